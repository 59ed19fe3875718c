"""Reading users' files, and writing results so that a crash never leaves half of one."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mxnet as mx

import gluon_mp

from ... import _files
from ..errors import InputError, last_line


class _WriteError(OSError):
    """Names the user's file, where the system names the scratch file or none."""


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces `target` on success. An OSError names `target`."""
    try:
        with _files.replacing(target) as scratch:
            yield scratch
    except _WriteError:
        raise
    except OSError as error:
        cause = error.strerror or str(error)
        raise _WriteError(error.errno, f"cannot be written ({cause})", str(target)) from error


def write_params(scratch: Path, write: Callable[[str], object]) -> None:
    """Has `write` save arrays, and reads them back: MXNet can miss the end of a full disk."""
    try:
        write(str(scratch))
        mx.nd.load(str(scratch))
    except mx.MXNetError as error:
        raise OSError("the disk is full, or limits a file's size") from error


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
        raise InputError(
            f"{file} does not hold this model's weights ({last_line(error)}); "
            "give the model flags and the classes that it was trained with"
        ) from error


def load_for_inference(net: mx.gluon.Block, checkpoint: Path, averaged: bool) -> dict[str, Any]:
    """Loads a checkpoint's weights, or their moving average, and returns its extras."""
    ema = gluon_mp.EMA(net, 0) if averaged else None
    try:
        extras = gluon_mp.load_checkpoint(checkpoint, net, ema=ema)
    except ValueError as error:
        raise InputError(str(error)) from error
    if ema:
        with ema.applied():
            params = net.collect_params().values()
            values = {param: param.list_data()[0].copy() for param in params}
        for param, value in values.items():
            param.set_data(value)
    return extras


def load_states(trainer: mx.gluon.Trainer, file: Path) -> None:
    try:
        trainer.load_states(str(file))
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from error
