"""Labelled images from class folders, RecordIO files or scikit-learn's digits."""

import argparse
import os
import struct
import threading
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mxnet as mx
import numpy as np

from .. import common
from ..common.folder import read_arguments
from ..errors import InputError

_SPLIT_FOLDERS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
_DIGITS_FOR_TRAINING = 1437
_MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Split:
    count: int
    #: From an index to RGB bytes and a class number.
    read: Callable[[int], tuple[np.ndarray, int]]
    #: From an index to the image's file, or what stands for it.
    name: Callable[[int], str] = str


@dataclass(frozen=True)
class Data:
    name: str
    classes: list[str]
    train: Split
    val: Split
    #: What the user should know about how the data was read.
    notes: tuple[str, ...] = ()


def open_data(args: argparse.Namespace) -> Data:
    if args.use_rec:
        return _record_data(args)
    data = _folder_data(args) if args.data_dir else _digits()
    if args.num_classes not in (None, len(data.classes)):
        raise InputError(
            f"--num-classes is {args.num_classes}, but {data.name} has {len(data.classes)}; "
            "leave the flag out"
        )
    return data


def _digits() -> Data:
    from sklearn.datasets import load_digits  # slow to import, and only the demo needs it

    digits = load_digits()
    images = np.repeat((digits.images * (255 / 16)).astype(np.uint8)[..., None], 3, axis=-1)

    def split(start: int, stop: int) -> Split:
        return Split(stop - start, lambda i: (images[start + i], digits.target[start + i]))

    train, val = split(0, _DIGITS_FOR_TRAINING), split(_DIGITS_FOR_TRAINING, len(images))
    return Data("UCI handwritten digits, from scikit-learn", list("0123456789"), train, val)


def _folder_data(args: argparse.Namespace) -> Data:
    # The results may be inside the data's folder, as in `--data-dir . --save-dir runs/first`.
    inside = (f for f in (args.save_dir, *args.save_dir.parents) if args.data_dir in f.parents)
    root, finder = args.data_dir, common.ImageFinder(*inside)
    if not root.is_dir():
        raise InputError(f"there is no folder {root}; check --data-dir")
    train_folder, val_folder = _split_folder(root, "train"), _split_folder(root, "val")
    if train_folder and not val_folder and not any(map(Path.is_dir, train_folder.iterdir())):
        train_folder = None  # a class, beside `car` and `bus`
    if val_folder and not train_folder and not args.eval:
        raise InputError(f"there is no folder {root / 'train'} beside {val_folder}; add it")
    val = _classes_in(val_folder, finder) if val_folder else {}
    if val_folder and not train_folder:
        source = args.resume or args.weights_file or args.resume_params
        known = read_arguments(source.parent).get("classes") if source else None
        train: dict[str, list[str]] = {name: [] for name in known or val}
        home = source.parent if known else val_folder
    else:
        home = train_folder or root
        train = _classes_in(home, finder)
        _check_not_empty(train, home, finder)
    if extra := sorted(val.keys() - train.keys()):
        raise InputError(
            f"{val_folder} has the class {extra[0]!r}, which {home} lacks; rename or remove it"
        )
    classes, notes = sorted(train), [finder.passed_over()]
    if not val_folder:
        train, val = _hold_out(train, home, args)
        notes.append(
            f"There is no val folder, so {args.val_fraction:.0%} of each class is held out"
        )
    if not any(val.values()):
        raise InputError(
            f"{val_folder or home} has no images to validate on; add some. {notes[0]}".strip()
        )
    if absent := [name for name in classes if not val.get(name)]:
        notes.append(f"Classes with no validation image: {', '.join(absent[:20])}")

    def split(images: dict[str, list[str]]) -> Split:
        files = [(f, label) for label, name in enumerate(classes) for f in images.get(name, ())]
        return Split(
            len(files), lambda i: (common.read_rgb(files[i][0]), files[i][1]), lambda i: files[i][0]
        )

    return Data(str(root), classes, split(train), split(val), tuple(filter(None, notes)))


def _split_folder(root: Path, split: str) -> Path | None:
    folders = [folder for folder in sorted(root.iterdir()) if folder.is_dir()]
    matches = (f for name in _SPLIT_FOLDERS[split] for f in folders if f.name.lower() == name)
    return next(matches, None)


def _classes_in(split: Path, finder: common.ImageFinder) -> dict[str, list[str]]:
    """The images of each class folder."""
    # macOS stores an accent apart from its letter, so one name can have two spellings.
    classes = {
        unicodedata.normalize("NFC", folder.name): finder.under(folder)
        for folder in split.iterdir()
        if folder.is_dir() and finder.enters(folder)
    }
    if not classes:
        raise InputError(f"{split} has no class folders; put each image in {split / 'CLASS'}")
    finder.leave_loose(split)
    return classes


def _check_not_empty(classes: dict[str, list[str]], home: Path, finder: common.ImageFinder) -> None:
    if empty := sorted(name for name, files in classes.items() if not files):
        kinds = " ".join(sorted(common.IMAGE_SUFFIXES))
        fault = f"{home / empty[0]} has no images ({kinds}); add some or remove the class."
        raise InputError(f"{fault} {finder.passed_over()}".strip())


def _hold_out(
    classes: dict[str, list[str]], home: Path, args: argparse.Namespace
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    train, val = {}, {}
    for name, files in classes.items():
        keys = {file: os.path.relpath(file, home) for file in files}
        chosen = common.held_out(list(keys.values()), args)
        train[name] = [file for file in files if keys[file] not in chosen]
        val[name] = [file for file in files if keys[file] in chosen]
    return train, val


class _Records:
    """An indexed RecordIO file, as `im2rec` writes it."""

    def __init__(self, args: argparse.Namespace, split: str) -> None:
        self.file = getattr(args, f"rec_{split}")
        if not self.file and not args.data_dir:
            raise InputError(f"RecordIO needs --rec-{split}, or --data-dir with {split}.rec in it")
        if not self.file:
            nested = args.data_dir / "rec" / f"{split}.rec"
            self.file = nested if nested.exists() else args.data_dir / f"{split}.rec"
        index = getattr(args, f"rec_{split}_idx") or self.file.with_suffix(".idx")
        for file, flag in ((self.file, f"--rec-{split}"), (index, f"--rec-{split}-idx")):
            if not file.is_file():
                raise InputError(f"there is no file {file}; give its place with {flag}")
        try:
            self._reader = mx.recordio.MXIndexedRecordIO(str(index), str(self.file), "r")
        except (IndexError, ValueError) as error:
            raise InputError(f"{index} is not a RecordIO index; rebuild it with im2rec") from error
        self.keys = self._reader.keys
        if not self.keys:
            raise InputError(f"{index} lists no records; rebuild it with im2rec")
        self._lock = threading.Lock()

    def unpack(self, index: int, classes: int) -> tuple[str, bytes, int]:
        name = f"record {self.keys[index]} of {self.file}"
        try:
            with self._lock:
                header, content = mx.recordio.unpack(self._reader.read_idx(self.keys[index]))
        except (mx.MXNetError, struct.error, TypeError, ValueError) as error:
            raise InputError(f"{name} is damaged; rebuild the file and its index") from error
        label = np.ravel(header.label)[0]
        if not 0 <= label < classes or label % 1:
            raise InputError(
                f"{name} has the label {label:g}, but the training classes are 0 to {classes - 1}"
            )
        return name, content, int(label)

    def count_classes(self) -> int:
        return 1 + max(self.unpack(i, _MAX_CLASSES)[2] for i in range(len(self.keys)))

    def split(self, classes: int) -> Split:
        def read(index: int) -> tuple[np.ndarray, int]:
            name, content, label = self.unpack(index, classes)
            return common.read_rgb(name, content), label

        return Split(len(self.keys), read, lambda index: f"record {self.keys[index]}")


def _record_data(args: argparse.Namespace) -> Data:
    val = _Records(args, "val")
    train = val if args.eval and not (args.rec_train or args.data_dir) else _Records(args, "train")
    count = args.num_classes or train.count_classes()
    return Data(str(train.file), list(map(str, range(count))), train.split(count), val.split(count))
