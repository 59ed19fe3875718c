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

import common
from common import InputError

_SPLIT_FOLDERS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
_DIGITS_FOR_TRAINING = 1437
_MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Split:
    count: int
    #: From an index to RGB bytes and a class number.
    read: Callable[[int], tuple[np.ndarray, int]]


@dataclass(frozen=True)
class Data:
    name: str
    classes: list[str]
    train: Split
    val: Split


def open_data(args: argparse.Namespace) -> Data:
    if args.use_rec:
        return _record_data(args)
    data = _folder_data(args.data_dir, args.eval) if args.data_dir else _digits()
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


def _folder_data(root: Path, val_only: bool) -> Data:
    val_folder = _split_folder(root, "val")
    train_folder = val_folder if val_only else _split_folder(root, "train")
    train, val = _class_folders(train_folder), _class_folders(val_folder)
    differences = [
        f"{', '.join(map(repr, sorted(extra)))} only in {folder}"
        for extra, folder in ((train.keys() - val, train_folder), (val.keys() - train, val_folder))
        if extra
    ]
    if differences:
        raise InputError(
            f"the splits' classes differ: {'; '.join(differences)}; rename, add or remove folders"
        )
    classes = sorted(train)

    def split(folders: dict[str, Path]) -> Split:
        files = [(f, label) for label, name in enumerate(classes) for f in _images(folders[name])]
        return Split(len(files), lambda i: (common.read_rgb(files[i][0]), files[i][1]))

    return Data(str(root), classes, split(train), split(val))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _split_folder(root: Path, split: str) -> Path:
    for name in _SPLIT_FOLDERS[split]:
        for folder in sorted(root.glob("*")):
            if folder.name.lower() == name and folder.is_dir():
                return folder
    raise InputError(
        f"there is no folder {root / split}; --data-dir must hold train/CLASS/ and val/CLASS/, "
        "or train.rec and val.rec with --use-rec"
    )


def _class_folders(split: Path) -> dict[str, Path]:
    # macOS stores an accent apart from its letter, so one name can have two spellings.
    folders = {
        unicodedata.normalize("NFC", folder.name): folder
        for folder in split.iterdir()
        if folder.is_dir() and _is_visible(folder.name)
    }
    if not folders:
        raise InputError(f"{split} has no class folders; put each image in {split / 'CLASS'}")
    return folders


def _images(folder: Path) -> list[str]:
    files = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = filter(_is_visible, subfolders)
        files += [
            os.path.join(parent, name)
            for name in filter(_is_visible, names)
            if os.path.splitext(name)[1].lower() in common.IMAGE_SUFFIXES
        ]
    if not files:
        kinds = " ".join(sorted(common.IMAGE_SUFFIXES))
        raise InputError(f"{folder} has no images ({kinds}); add some or remove the class")
    return sorted(files)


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

        return Split(len(self.keys), read)


def _record_data(args: argparse.Namespace) -> Data:
    val = _Records(args, "val")
    train = val if args.eval and not (args.rec_train or args.data_dir) else _Records(args, "train")
    count = args.num_classes or train.count_classes()
    return Data(str(train.file), list(map(str, range(count))), train.split(count), val.split(count))
