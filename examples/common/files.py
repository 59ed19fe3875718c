"""Reading users' files, and writing results so that a crash never leaves half of one."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mxnet as mx


class InputError(Exception):
    """A fault in the user's data or flags. `Run` prints it without a traceback."""


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a scratch path with `target`'s suffix, which replaces `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{os.getpid()}-{target.name}")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def read_lines(file: Path) -> list[str]:
    """A text file's lines, stripped, in the encodings that editors save. Blank ones are kept."""
    try:
        raw = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file} ({error.strerror}); check the path") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    # Not str.splitlines, which also splits at form feeds and Unicode's separators.
    return [line.strip() for line in io.StringIO(text, newline=None)]


def load_weights(net: mx.gluon.Block, file: Path, devices: list[mx.Context], **kwargs: Any) -> None:
    """Loads a `.params` file of any precision."""
    if not file.is_file():
        raise InputError(f"there is no weights file at {file}; check the path")
    try:
        net.load_parameters(str(file), ctx=devices, cast_dtype=True, **kwargs)
    except (AssertionError, ValueError, mx.MXNetError) as error:
        cause = str(error).strip().splitlines()[-1][:200]
        raise InputError(
            f"{file} does not hold this model's weights ({cause}); "
            "give the model flags and the classes that it was trained with"
        ) from error


def load_states(trainer: mx.gluon.Trainer, file: Path) -> None:
    try:
        trainer.load_states(str(file))
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from error
