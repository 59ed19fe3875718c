"""Images with masks: a folder in Pascal VOC layout, GluonCV's data sets, or synthetic shapes."""

import argparse
import re
import unicodedata
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import gluoncv
import numpy as np
from PIL import ImageFile

from .. import common
from ..errors import InputError
from .segment_flags import IGNORE

_SHAPES = ["background", "disc", "box", "line"]


@dataclass(frozen=True)
class Split:
    title: str
    classes: list[str]
    names: list[str]
    #: From an index to RGB bytes and a byte label for each pixel.
    read: Callable[[int], tuple[np.ndarray, np.ndarray]]


def open_split(args: argparse.Namespace, split: str, masks: bool = True) -> Split:
    """Without `masks`, every label is IGNORE."""
    if args.dataset:
        data = _gluoncv_split(args.dataset, args.data_dir, split, masks)
    elif args.data_dir:
        data = _voc_split(args, split, masks)
    else:
        data = _synthetic_split(split)
    if args.num_classes not in (None, len(data.classes)):
        raise InputError(
            f"--num-classes is {args.num_classes}, but {data.title} has {len(data.classes)}; "
            "leave the flag out"
        )
    return data


def _synthetic_split(split: str) -> Split:
    def read(index: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([zlib.crc32(split.encode()), index])
        mask = np.zeros((64, 64), np.uint8)
        centre, corner, start, end = (
            tuple(point) for point in rng.integers(0, 64, (4, 2)).tolist()
        )
        cv2.circle(mask, centre, int(rng.integers(10, 20)), [1], cv2.FILLED)
        cv2.rectangle(mask, (*corner, 26, 22), [2], cv2.FILLED)
        cv2.line(mask, start, end, [3], 9)
        colours = np.array([[90, 90, 90], [200, 70, 70], [70, 200, 70], [70, 70, 200]])
        image = (colours + rng.normal(0, 20, colours.shape))[mask] + rng.normal(0, 25, (64, 64, 3))
        return image.clip(0, 255).astype(np.uint8), mask

    names = [f"synthetic-{index:03d}" for index in range(96 if split == "train" else 16)]
    return Split("Synthetic shapes (generated, not real data)", _SHAPES, names, read)


def _gluoncv_split(name: str, root: Path | None, split: str, masks: bool) -> Split:
    class Untransformed(gluoncv.data.datasets[name]):
        """Not every data set has a mode for whole images, so this replaces the validation crop."""

        def _val_sync_transform(self, image: Any, mask: Any) -> tuple[Any, Any]:
            return self._img_transform(image), self._mask_transform(mask)

    ImageFile.LOAD_TRUNCATED_IMAGES = name == "mhpv1"  # GluonCV sets it for that data set's sake
    try:
        options = {"root": str(root)} if root else {}
        data = Untransformed(split=split, mode="val" if masks else "test", **options)
    except (AssertionError, OSError, RuntimeError) as error:
        raise InputError(
            f"cannot open split {split!r} of GluonCV's {name} ({error or 'a file is missing'}); "
            "prepare it with GluonCV's scripts, and give its root as --data-dir"
        ) from error
    files = getattr(data, "images", None) or data.ids
    classes = getattr(data, "CLASSES", None) or range(data.NUM_CLASS)

    def read(index: int) -> tuple[np.ndarray, np.ndarray]:
        try:
            image, mask = data[index]
        except (AssertionError, OSError) as error:
            raise InputError(f"cannot read {files[index]} or its mask ({error})") from error
        image = image.asnumpy().astype(np.uint8)
        if not masks:
            return _unlabelled(image)
        labels = mask.asnumpy()
        labels[labels == -1] = IGNORE
        return image, _checked(labels, image, data.NUM_CLASS, f"the mask of {files[index]}")

    return Split(name, list(map(str, classes)), [Path(str(file)).stem for file in files], read)


def _voc_split(args: argparse.Namespace, split: str, masks: bool) -> Split:
    root, classes = args.data_dir, args.num_classes
    lists = _child(root, "ImageSets", "Segmentation")
    has_val = any(_key(file.name) == "val.txt" for file in lists.iterdir())
    divided = not (has_val or args.no_val) and split in ("val", args.train_split)
    listing = _child(lists, f"{args.train_split if divided else split}.txt")
    images = _Folder(_child(root, "JPEGImages"), common.IMAGE_SUFFIXES)
    labels = _Folder(_child(root, "SegmentationClass"), frozenset({".png"})) if masks else None
    pairs = []
    for number, line in enumerate(common.read_lines(listing), 1):
        if not line.strip(",;") or line.startswith("#"):
            continue
        image = next(filter(None, map(images.find, _readings(line))), None)
        if image is None:
            raise InputError(
                f"{listing}, line {number}: there is no image {line[:100]!r} in {images.path}; "
                "add it or remove the line"
            )
        mask = labels.find(image.stem) if labels else None
        if labels and mask is None:
            raise InputError(
                f"the mask {labels.path / image.stem}.png is missing; add it or remove line "
                f"{number} of {listing}"
            )
        pairs.append((image, mask))
    if not pairs:
        raise InputError(f"{listing} is empty; list one image's name on each line")
    title = str(listing)
    if divided:
        chosen = common.held_out(list(dict.fromkeys(image.stem for image, _ in pairs)), args)
        pairs = [pair for pair in pairs if (pair[0].stem in chosen) == (split == "val")]
        title += f" (there is no val.txt, so {args.val_fraction:.0%} is held out)"

    def read(index: int) -> tuple[np.ndarray, np.ndarray]:
        image_file, mask_file = pairs[index]
        # Masks are drawn on the stored pixels, whatever the camera's orientation tag says.
        image = common.read_rgb(image_file, upright=False)
        if mask_file is None:
            return _unlabelled(image)
        return image, _checked(_read_mask(mask_file), image, classes, str(mask_file))

    return Split(title, _class_names(root, classes), [i.stem for i, _ in pairs], read)


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _child(folder: Path, *names: str) -> Path:
    """A path below `folder`, in whichever letter case it has."""
    for name in names:
        matches = (child for child in sorted(folder.glob("*")) if _key(child.name) == _key(name))
        folder = folder / name if (folder / name).exists() else next(matches, folder / name)
    if not folder.exists():
        raise InputError(
            f"{folder} is missing; --data-dir must hold JPEGImages/, SegmentationClass/ and "
            "ImageSets/Segmentation/SPLIT.txt"
        )
    return folder


class _Folder:
    """Finds a file by its name without the suffix: exactly, or else in any letter case."""

    def __init__(self, path: Path, suffixes: frozenset[str]) -> None:
        self.path = path
        files = [file for file in sorted(path.glob("*")) if file.suffix.lower() in suffixes]
        self._exact = {file.stem: file for file in files}
        self._loose = {_key(file.stem): file for file in files}

    def find(self, stem: str) -> Path | None:
        return self._exact.get(stem) or self._loose.get(_key(stem))


def _readings(line: str) -> list[str]:
    """What a list's line may mean: a name, a file or a path, alone or in the first column."""
    # A name may hold spaces, so a space ends it only if a path or a PNG follows.
    column = re.split(r"[,;\t]|\s#|\s+(?=\S*[/\\]|\S+\.png$)", line)[0]
    fields = [line, column] if "/" not in line and "\\" not in line else [column, line]
    names = [re.split(r"[/\\]", field.strip(" \"'"))[-1] for field in fields]
    return [reading for name in names for reading in (name, name.rpartition(".")[0])]


def _class_names(root: Path, classes: int) -> list[str]:
    file = root / "class_names.txt"
    if not file.is_file():
        return list(map(str, range(classes)))
    names = list(filter(None, common.read_lines(file)))
    if len(names) != classes:
        raise InputError(f"{file} names {len(names)} classes, but --num-classes is {classes}")
    return names


def _read_mask(file: Path) -> np.ndarray:
    with common.open_image(file) as image:
        mode, labels = image.mode, np.asarray(image)
    if labels.ndim == 2:  # a palette's indices, or grey values
        return labels
    if mode != "LA" and (labels[..., :3] != labels[..., :1]).any():
        raise InputError(f"{file} is in colour; save class numbers as a palette or grey PNG")
    return labels[..., 0]


def _unlabelled(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return image, np.full(image.shape[:2], IGNORE, np.uint8)


def _checked(labels: np.ndarray, image: np.ndarray, classes: int, name: str) -> np.ndarray:
    if labels.shape != image.shape[:2]:
        raise InputError(
            f"{name} is {labels.shape[1]}x{labels.shape[0]}, but its image is "
            f"{image.shape[1]}x{image.shape[0]}; save them at one size"
        )
    stray = labels[(labels >= classes) & (labels != IGNORE)]
    if stray.size:
        raise InputError(
            f"{name} has the label {stray.max()}, but the classes are 0 to {classes - 1}; "
            f"raise --num-classes, or mark such pixels {IGNORE} to ignore them"
        )
    return labels.astype(np.uint8)
