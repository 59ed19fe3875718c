"""Detects writes to a set of NDArrays, through a hook in MXNet's engine (src/core/watch.cc)."""

import ctypes
from typing import Any

from mxnet import nd

from .._mxnet import engine, storage
from .._mxnet.arrays import detached_from
from . import loader


@loader.once
def _connected(library: ctypes.CDLL) -> ctypes.CDLL:
    library.gmp_watch_open.restype = library.gmp_watch_earlier.restype = ctypes.c_void_p
    library.gmp_watch_connect(engine.watch_entry_points(), ctypes.c_size_t(storage.VARIABLE_OFFSET))
    return library


def is_available() -> bool:
    return loader.absence() is None


class Watch:
    """Detects writes to the arrays added to it, until it is closed or garbage-collected.

    It holds no reference to the arrays, so the caller must keep them alive.

    Args:
        copies: Whether to copy each array just before the first write to it.
    """

    _address: Any = None

    def __init__(self, copies: bool) -> None:
        self._core = _connected(loader.loaded())
        self._address = ctypes.c_void_p(self._core.gmp_watch_open(copies))

    def add(self, handles: Any) -> bool:
        """Starts watching more arrays. Adds none and returns False if a watched one was written."""
        return not self._core.gmp_watch_update(self._address, handles, len(handles))

    def count_written(self) -> int:
        return int(self._core.gmp_watch_update(self._address, None, 0))

    def earlier(self, array: nd.NDArray) -> nd.NDArray | None:
        """Returns a copy of the array from before its first write, or None if it is unwritten."""
        handle = self._core.gmp_watch_earlier(self._address, array.handle)
        return detached_from(handle) if handle else None

    def ignore_this_thread(self, ignores: bool) -> None:
        self._core.gmp_watch_exempt(self._address if ignores else None)

    def close(self) -> None:
        address, self._address = self._address, None
        if address:
            self._core.gmp_watch_close(address)

    __del__ = close
