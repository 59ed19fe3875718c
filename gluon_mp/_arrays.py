"""Moves arrays between dtypes, and to and from NumPy, rounding to nearest even."""

from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd

from . import _dtypes
from ._dtypes import BFLOAT16
from ._mxnet.arrays import dtype_of, invoke


def convert(x: nd.NDArray, dtype: str, out: nd.NDArray | None = None) -> nd.NDArray:
    """`x` in `dtype`, differentiably; `x` itself if it has that dtype and there is no `out`."""
    if out is None and dtype_of(x) == dtype:
        return x
    return invoke("amp_cast", [x], out, dtype=dtype)


def astype(x: nd.NDArray, dtype: Any) -> nd.NDArray:
    """A copy of `x` in `dtype`, rounded to nearest even. Gradients flow through it."""
    name = _dtypes.name_of(dtype)
    return x.copy() if dtype_of(x) == name else convert(x, name)


def array(obj: Any, dtype: Any = None, ctx: mx.Context | None = None) -> nd.NDArray:
    """An NDArray of `obj`. Without `dtype`, an array keeps its own and a list becomes float32."""
    values = asnumpy(obj) if isinstance(obj, nd.NDArray) else obj
    if dtype is None:
        dtype = values.dtype if isinstance(values, np.ndarray) else _dtypes.FLOAT32
    name = _dtypes.name_of(dtype)
    with np.errstate(over="ignore"):
        values = np.array(values, ndmin=1).astype(_dtypes.for_numpy(name), order="C")
    if name == BFLOAT16:
        values = values.view(_dtypes.for_mxnet(name))
    return nd.array(values, ctx=ctx, dtype=_dtypes.for_mxnet(name))


def asnumpy(x: nd.NDArray) -> np.ndarray:
    """`x` as a NumPy array; bfloat16 arrives as `ml_dtypes.bfloat16`."""
    values = x.asnumpy()
    return values.view(_dtypes.for_numpy(BFLOAT16)) if dtype_of(x) == BFLOAT16 else values
