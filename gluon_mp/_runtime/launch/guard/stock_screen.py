"""The guard's quick test for the sums, sines and cosines that stock's kernels compute.

It does for them what the native core's screen (src/core/screen.cc) does for its own operators: it
reads their values while the model's own graph runs, and assumes the largest rounding error.
"""

import ctypes
import math
from collections.abc import Sequence

import ml_dtypes
import mxnet as mx
import numpy as np
from mxnet import nd

from ...._arrays.casts import asnumpy
from ...._compiler.sampling import PERIODIC
from ...._dtypes import for_numpy
from ...._ir.graph import Node

#: `kLimit` of the core's screen.
_LIMIT = 0.03
#: About this many values of an array are looked at.
_VALUES = 2**13


class StockScreen:
    """Screens the nodes in `readers` during one pass. `see` is a hook for the pass's `CachedOp`."""

    def __init__(self, readers: Sequence[Node], dtype: str) -> None:
        self.readers = {(node.name, node.op): len(node.inputs) for node in readers}
        limits = ml_dtypes.finfo(for_numpy(dtype))
        self._eps, self._subnormal = float(limits.eps), float(limits.smallest_subnormal)
        #: The mean squares of the inputs of the operator that is running.
        self._powers: list[float] = []
        self._unchecked = len(readers)

    @property
    def has_passed(self) -> bool:
        """Whether every reader has run, and none may have lost information."""
        return self._unchecked == 0

    def see(self, name: bytes, op: bytes, handle: int) -> None:
        """Takes an operator's inputs, then its result. `name` is the node's, with a suffix."""
        array = nd.NDArray(ctypes.c_void_p(handle))
        key = name.decode().rpartition("_")[0], op.decode()
        if key not in self.readers:
            return
        self._powers.append(_mean_square(array))
        if len(self._powers) > self.readers[key]:
            *operands, result = self._powers
            self._powers = []
            spacing = max(math.sqrt(np.max(operands)) * self._eps, self._subnormal)
            # An error in an angle is compared with one radian.
            signal = 1 if key[1] in PERIODIC else result
            self._unchecked -= spacing**2 / 12 <= _LIMIT**2 * signal < math.inf


def _mean_square(array: nd.NDArray) -> float:
    try:
        values = asnumpy(array).reshape(-1)
    except mx.MXNetError:  # a hook cannot raise, so leave the error to the exact test's pass
        return math.nan
    sample = values[:: values.size // _VALUES | 1].astype(np.float64)
    return float(np.square(sample).sum()) / max(sample.size, 1)
