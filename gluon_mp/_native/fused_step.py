"""Python bindings for the native core's fused optimizer step, sums of squares and copies."""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import mxnet as mx
from mxnet import nd
from mxnet.base import check_call

from .._mxnet.engine import empty_doubles, entry_points
from . import loader

MAX_STATES = 3
#: One tensor's arrays, as `Row` in src/step/step.cc: the handles of its weight, gradient, master
#: and MAX_STATES states (0 for a missing one); their `Form`s, one byte each from the master on;
#: and the seed for stochastic rounding.
Row = tuple[int, ...]
_PLAIN = {bool, int, float, type(None)}


@functools.cache
def _connect(library: ctypes.CDLL) -> ctypes.CDLL:
    library.gmp_engine_connect(entry_points())
    library.gmp_step_settings.restype = ctypes.c_char_p
    return library


def connected() -> ctypes.CDLL | None:
    """The native core, ready to queue work on MXNet's engine, or None if it is not available."""
    library = loader.library()
    return None if library is None else _connect(library)


@functools.cache
def _setting_names(library: ctypes.CDLL, kernel: bytes, per_tensor: bool) -> list[str]:
    names = library.gmp_step_settings(kernel, per_tensor)
    if names is None:
        raise ValueError(f"src/step/optimizers.cc registers no kernel named {kernel.decode()!r}")
    return names.decode().split()


def _c_array(code: str, values: Sequence[Any]) -> bytes:
    return struct.pack(f"{len(values)}{code}", *values)


def _handles(arrays: Sequence[nd.NDArray]) -> bytes:
    return _c_array("Q", list(map(operator.attrgetter("handle.value"), arrays)))


def as_number(setting: Any) -> float:
    """An optimizer's setting as a number. None gives 0, and a one-element NDArray its value."""
    return setting.asscalar() if isinstance(setting, nd.NDArray) else setting or 0


class FusedStep:
    """Updates many tensors in one asynchronous engine call.

    The kernel's struct in src/step/optimizers.cc names the settings that it needs, and they are
    read from the attributes of `settings`. The caller keeps the rows' arrays alive until `push`.
    """

    def __init__(self, library: ctypes.CDLL, kernel: str, rows: list[Row]) -> None:
        self._library, self._kernel = library, kernel.encode()
        self._set_rows(rows)
        #: The shared settings that `_packed` holds, if they are all plain numbers.
        self._values: list[Any] | None = None

    def _set_rows(self, rows: list[Row]) -> None:
        self._rows, self._table = rows, _c_array("Q", [*chain.from_iterable(rows)])

    def _shared(self, settings: Any) -> bytes:
        names = _setting_names(self._library, self._kernel, False)
        values = list(map(getattr, repeat(settings), names))
        if not set(map(type, values)) <= _PLAIN or values != self._values:
            self._packed = _c_array("d", list(map(as_number, values)))
            self._values = values if set(map(type, values)) <= _PLAIN else None
        return self._packed

    def fits(self, settings: Any, needs_master: bool, flags: Any = None) -> bool:
        """Whether the kernel can take every row. It sets each row's entry in `flags` if it can."""
        count, check = len(self._rows), self._library.gmp_step_check
        flags = flags or (ctypes.c_bool * count)()
        shared = self._shared(settings)
        return not check(self._kernel, shared, self._table, count, needs_master, flags)

    def drop_unfit(self, settings: Any, needs_master: bool) -> list[int]:
        """Drops the rows that the kernel cannot take, and returns their positions."""
        count = len(self._rows)
        fits = (ctypes.c_bool * count)()
        if self.fits(settings, needs_master, fits):
            return []
        self._set_rows([row for row, fit in zip(self._rows, fits, strict=True) if fit])
        return [at for at in range(count) if not fits[at]]

    def push(self, settings: Any, per_tensor: Mapping[str, Sequence[float]]) -> None:
        """Queues the step. `per_tensor` maps each per-tensor setting to a value for every row."""
        names, count = _setting_names(self._library, self._kernel, True), len(self._rows)
        values = chain.from_iterable(per_tensor[name] for name in names)
        columns = struct.pack(f"{len(names) * count}d", *values)
        if count:
            step = self._library.gmp_step
            check_call(step(self._kernel, self._shared(settings), columns, self._table, count))


def sum_of_squares(arrays: Sequence[nd.NDArray], ctx: mx.Context) -> nd.NDArray | None:
    """Each array's sum of squares, as a float64 vector that is computed asynchronously.

    A sum is finite if and only if all of its array is. Returns None without the native core, or
    unless all arrays are float32, float16 or bfloat16, dense or row-sparse, and on a CPU.
    """
    library = connected()
    if library is None:
        return None
    sums = empty_doubles(len(arrays), ctx.device_id)
    status = library.gmp_sum_of_squares(_handles(arrays), len(arrays), sums.handle)
    check_call(min(status, 0))
    return None if status else sums


def copier(sources: Sequence[nd.NDArray], targets: Sequence[nd.NDArray]) -> Callable[[], None]:
    """A function that copies each of these dense CPU arrays to its target, in one engine call."""
    library, arrays = _connect(loader.loaded()), [*sources, *targets]

    def copy() -> None:
        status = library.gmp_copy_arrays(_handles(arrays), len(sources))
        check_call(min(status, 0))
        if status:
            raise ValueError("an array and its copy differ in shape, dtype or device")

    return copy
