"""The fused optimizer step and the sums of squares of the native core."""

import ctypes
import enum
import functools
import math
import struct
from collections.abc import Sequence
from itertools import chain

import mxnet as mx
from mxnet import nd
from mxnet.base import check_call

from .._mxnet.arrays import dtype_of
from .._mxnet.engine import empty_doubles, entry_points
from . import loader

MAX_STATES = 3
#: `Row` of src/step/step.cc: the addresses of a tensor's weight, gradient, master and MAX_STATES
#: states, 0 where there is none; their forms, a byte each from the master on; and a key.
Row = tuple[int, ...]
_ROW_SIZE = 5 + MAX_STATES


class Rule(enum.IntEnum):
    SGD = 0
    NAG = 1
    ADAM = 2
    ADAMW = 3
    RMSPROP = 4
    CENTERED_RMSPROP = 5
    LARS = 6
    LAMB = 7
    SIGNUM = 8
    FTML = 9
    DCASGD = 10
    ADAGRAD = 11
    ADADELTA = 12
    FTRL = 13
    ADAMAX = 14
    NADAM = 15
    AVERAGE = 16


class Absent(enum.IntEnum):
    """What becomes of the rows that a sparse gradient lacks."""

    UNSUPPORTED = 0
    LEFT_ALONE = 1
    ZERO = 2


class Settings(ctypes.Structure):
    """What all tensors of a step share, laid out as in src/step/rules.h."""

    _fields_ = (
        ("rule", ctypes.c_int),
        ("absent_rows", ctypes.c_int),
        ("rescale", ctypes.c_float),
        ("clip_gradient", ctypes.c_float),
        ("momentum", ctypes.c_float),
        ("beta1", ctypes.c_float),
        ("beta2", ctypes.c_float),
        ("epsilon", ctypes.c_float),
        ("clip_weights", ctypes.c_float),
        ("strength", ctypes.c_float),
        ("lower_bound", ctypes.c_float),
        ("upper_bound", ctypes.c_float),
    )


def limit(value: float | None, unused: float = math.inf) -> float:
    """A limit as the kernels take it. For stock optimizers None, 0 and less all mean no limit."""
    return value if value and value > 0 else unused


@functools.cache
def _connect(library: ctypes.CDLL) -> ctypes.CDLL:
    library.gmp_engine_connect(entry_points())
    return library


def connected() -> ctypes.CDLL | None:
    """The native core, ready to run on MXNet's engine, or None."""
    library = loader.library()
    return None if library is None else _connect(library)


def _table(rows: Sequence[Row]) -> bytes:
    return struct.pack(f"{len(rows) * _ROW_SIZE}Q", *chain.from_iterable(rows))


class FusedStep:
    """Updates many tensors in one asynchronous engine call. Its caller keeps their arrays alive."""

    def __init__(self, library: ctypes.CDLL, settings: Settings, rows: Sequence[Row]) -> None:
        self._library, self._settings = library, ctypes.byref(settings)
        self._rows, self._table = rows, _table(rows)

    def keep_fitting(self, state_count: int, needs_master: bool) -> list[int]:
        """Drops the rows that the kernels cannot take, and returns their positions."""
        count = len(self._rows)
        fits = (ctypes.c_bool * count)()
        if not self._library.gmp_step_check(
            self._settings, self._table, count, state_count, needs_master, fits
        ):
            return []
        self._rows = [row for row, fit in zip(self._rows, fits, strict=True) if fit]
        self._table = _table(self._rows)
        return [at for at in range(count) if not fits[at]]

    def push(self, rates: Sequence[Sequence[float]]) -> None:
        """`rates` holds one list for each member of `Rates` in src/step/rules.h."""
        values = (ctypes.c_float * (len(rates) * len(self._rows)))()
        values[:] = list(chain.from_iterable(rates))
        check_call(self._library.gmp_step(self._settings, self._table, values, len(self._rows)))


def sum_of_squares(
    arrays: Sequence[nd.NDArray], ctx: mx.Context | None = None
) -> nd.NDArray | None:
    """One float64 sum for each array, computed asynchronously; None without the core.

    A sum is finite exactly when every element of its array is. Of a row-sparse array only the
    stored rows are read. `ctx`, where the caller knows it, is that of the arrays.
    """
    library = connected()
    if library is None:
        return None
    if not arrays:
        raise ValueError("sum_of_squares needs at least one array")
    sums = empty_doubles(len(arrays), (ctx or arrays[0].context).device_id)
    handles = struct.pack(f"{len(arrays)}Q", *[array.handle.value for array in arrays])
    status = library.gmp_sum_of_squares(handles, len(arrays), sums.handle)
    if status > 0:
        unfit = arrays[status - 1]
        raise ValueError(
            f"sum_of_squares takes float32, float16 and bfloat16 arrays on a CPU, dense or "
            f"row-sparse, but array {status - 1} is {dtype_of(unfit)} with {unfit.stype} storage "
            f"on {unfit.context}"
        )
    check_call(status)
    return sums
