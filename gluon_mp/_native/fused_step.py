"""The fused optimizer step and the sums of squares of the native core."""

import ctypes
import enum
import functools
import math
from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet import nd
from mxnet.base import check_call

from .._mxnet.arrays import dtype_of
from .._mxnet.engine import entry_points
from . import loader

MAX_STATES = 3
#: A tensor's weight, gradient, master and MAX_STATES states, as addresses; 0 where there is none.
Row = tuple[int, ...]


class Rule(enum.IntEnum):
    SGD = 0
    NAG = 1
    ADAM = 2
    ADAMW = 3
    RMSPROP = 4
    CENTERED_RMSPROP = 5
    LARS = 6
    LAMB = 7


class Settings(ctypes.Structure):
    """What all tensors of a step share, laid out as in src/step/rules.h."""

    _fields_ = (
        ("rule", ctypes.c_int),
        ("rescale", ctypes.c_float),
        ("clip_gradient", ctypes.c_float),
        ("momentum", ctypes.c_float),
        ("beta1", ctypes.c_float),
        ("beta2", ctypes.c_float),
        ("epsilon", ctypes.c_float),
        ("clip_weights", ctypes.c_float),
        ("eta", ctypes.c_float),
        ("lower_bound", ctypes.c_float),
        ("upper_bound", ctypes.c_float),
    )


def limit(value: float | None, unused: float = math.inf) -> float:
    """A limit as the kernels take it. For stock optimizers None, 0 and less all mean no limit."""
    return value if value and value > 0 else unused


@functools.cache
def _connected(library: ctypes.CDLL) -> ctypes.CDLL:
    library.gmp_engine_connect(entry_points())
    return library


class FusedStep:
    """Updates many tensors in one asynchronous engine call. Its caller keeps their arrays alive."""

    def __init__(self, library: ctypes.CDLL, rows: Sequence[Row]) -> None:
        self._library = _connected(library)
        self._rows = np.array(rows, np.uintp)

    def keep_fitting(self, state_count: int, needs_master: bool) -> list[bool]:
        """Says which rows the kernels can take, and drops the others."""
        fits = np.zeros(len(self._rows), np.bool_)
        self._library.gmp_step_check(
            self._rows.ctypes, len(fits), state_count, ctypes.c_bool(needs_master), fits.ctypes
        )
        self._rows = self._rows[fits]
        return list(fits.tolist())

    def push(self, settings: Settings, rates: Sequence[Sequence[float]]) -> None:
        """`rates` holds one list for each member of `Rates` in src/step/rules.h."""
        table = np.ascontiguousarray(np.array(rates, np.float32).T)
        check_call(
            self._library.gmp_step(
                ctypes.byref(settings), self._rows.ctypes, table.ctypes, len(self._rows)
            )
        )


def sum_of_squares(arrays: Sequence[nd.NDArray]) -> nd.NDArray | None:
    """One float64 sum for each dense CPU array, computed asynchronously; None without the core.

    A sum is finite exactly when every element of its array is.
    """
    library = loader.library()
    if library is None:
        return None
    if not arrays:
        raise ValueError("sum_of_squares needs at least one array")
    sums = nd.empty(len(arrays), mx.cpu(arrays[0].context.device_id), np.float64)
    handles = np.array([array.handle.value for array in arrays], np.uintp)
    status = _connected(library).gmp_sum_of_squares(handles.ctypes, len(arrays), sums.handle)
    if status > 0:
        unfit = arrays[status - 1]
        raise ValueError(
            f"sum_of_squares takes dense float32, float16 and bfloat16 arrays on a CPU, but array "
            f"{status - 1} is {dtype_of(unfit)} with {unfit.stype} storage on {unfit.context}"
        )
    check_call(status)
    return sums
