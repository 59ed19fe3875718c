"""Writes files so that a crash leaves the old one or the new one, never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path with `path`'s suffix, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{secrets.token_hex(4)}-{target.name[-48:]}")
    scratch.touch(exist_ok=False)
    try:
        # Some writers put a private file in the scratch file's place.
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        _flush(scratch)
        with suppress(PermissionError):
            scratch.chmod(mode)
        scratch.replace(target)
        # Not every file system can flush a folder.
        with suppress(OSError):
            _flush(target.parent)
    finally:
        scratch.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
