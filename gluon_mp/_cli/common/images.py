"""Decoding images as people save them. They stay uint8 until a whole batch is converted."""

import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

# Pillow's limit, so that both decoders refuse the same images. OpenCV reads it on import.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", "178956970")
import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from ..errors import InputError
from .folder import is_run

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".tif", ".tiff", ".webp"}
)
_LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
IMAGENET_MEAN = (123.68, 116.779, 103.939)
IMAGENET_STD = (58.393, 57.12, 57.375)

# OpenCV's own pool would compete with the model's threads.
cv2.setNumThreads(0)


def is_visible(name: str) -> bool:
    """Whether a file or folder is the user's own, and not one that a file manager has left."""
    return not name.startswith(".") and name.lower() not in _LITTER


class ImageFinder:
    """Walks folders for images, and counts the other files that it meets."""

    def __init__(self, *excluded: Path) -> None:
        self._excluded = {folder.resolve() for folder in excluded}
        self._others: Counter[str] = Counter()

    def enters(self, folder: Path) -> bool:
        """Runs and other results are no source of images."""
        return (
            is_visible(folder.name)
            and not is_run(folder)
            and folder.resolve() not in self._excluded
        )

    def under(self, folder: Path) -> list[str]:
        def refuse(error: OSError) -> None:
            raise error

        files, seen = [], {folder.resolve()}
        for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
            inside = {
                Path(parent, name).resolve(): name
                for name in sorted(subfolders)
                if self.enters(Path(parent, name))
            }
            subfolders[:] = [name for place, name in inside.items() if place not in seen]
            seen |= inside.keys()
            for name in filter(is_visible, names):
                suffix = os.path.splitext(name)[1].lower()
                if suffix in IMAGE_SUFFIXES:
                    files.append(os.path.join(parent, name))
                else:
                    self._others[suffix or "with no suffix"] += 1
        return sorted(files)

    def leave_loose(self, folder: Path) -> None:
        """Counts the images that lie beside the class folders."""
        names = filter(is_visible, os.listdir(folder))
        if count := sum(os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES for name in names):
            self._others["in no class folder"] += count

    def passed_over(self) -> str:
        """A sentence on the other files, or nothing."""
        kinds = ", ".join(f"{count} {kind}" for kind, count in self._others.most_common(8))
        return kinds and f"Files passed over: {kinds}"


@contextmanager
def _named(name: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {name} ({cause}); replace or remove it") from error


@contextmanager
def open_image(name: Path | str, content: bytes | None = None) -> Iterator[Image.Image]:
    """Opens a file, or `content` under that name. A failure to decode it names it."""
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # importing GluonCV sets it
    with _named(name), Image.open(name if content is None else io.BytesIO(content)) as image:
        yield image


def read_rgb(name: Path | str, content: bytes | None = None, upright: bool = True) -> np.ndarray:
    """Height x width x 3 bytes. `upright` applies the camera's orientation tag."""
    if content is None:
        with _named(name), open(name, "rb") as file:
            content = file.read()
    # OpenCV opens a small JPEG several times as fast as Pillow. But it pads a truncated file
    # without a word, and is inexact on Adobe's CMYK, so it gets only the ordinary ones.
    if (
        content.startswith(b"\xff\xd8")
        and content.endswith(b"\xff\xd9")
        and b"Adobe" not in content
    ):
        flags = cv2.IMREAD_COLOR | (0 if upright else cv2.IMREAD_IGNORE_ORIENTATION)
        with suppress(cv2.error):  # Pillow then says what is wrong
            return cv2.cvtColor(
                cv2.imdecode(np.frombuffer(content, np.uint8), flags), cv2.COLOR_BGR2RGB
            )
    with open_image(name, content) as image:
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.has_transparency_data:  # as a viewer shows it: hidden pixels hold anything
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def to_network_input(
    images: np.ndarray, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> np.ndarray:
    """A batch of NHWC bytes as normalised NCHW float32."""
    batch = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)
    batch -= np.array(mean, np.float32)[:, None, None]
    batch /= np.array(std, np.float32)[:, None, None]
    return batch
