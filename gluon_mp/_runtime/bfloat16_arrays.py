"""Hooks that carry values between NumPy and bfloat16 arrays. Stock takes them for integers."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd
from mxnet.ndarray import ndarray, utils
from mxnet.ndarray.numpy import _api_internal
from mxnet.numpy import multiarray

from .._dtypes import BFLOAT16, for_mxnet, for_numpy
from .._mxnet.arrays import dtype_of, invoke
from .patches import Patches

Original = Callable[..., Any]
#: What `mx.np` calls MXNet's structured bfloat16 dtype.
NUMPY_NAME = for_mxnet(BFLOAT16).name


def install(patches: Patches) -> None:
    patches.wrap(nd.NDArray, "asnumpy", _asnumpy)
    patches.wrap(nd.NDArray, "_sync_copyfrom", _copy_from)
    for owner, name in (
        (ndarray, "array"),
        (utils, "_array"),
        (multiarray, "array"),
        (mx.np, "array"),
    ):
        patches.wrap(owner, name, _array)
    patches.wrap(_api_internal, "zeros", _zeros)


def _asnumpy(original: Original, x: nd.NDArray) -> Any:
    values = original(x)
    return values.view(for_numpy(BFLOAT16)) if values.dtype.names else values


def _as_bits(source: Any) -> Any:
    if isinstance(source, nd.NDArray):
        return source
    values = np.asarray(source)
    if values.dtype.names:
        return values
    return values.astype(for_numpy(BFLOAT16), order="C").view(for_mxnet(BFLOAT16))


def _copy_from(original: Original, x: nd.NDArray, source: Any) -> None:
    original(x, _as_bits(source) if dtype_of(x) == BFLOAT16 else source)


def _array(original: Original, *args: Any, **kwargs: Any) -> Any:
    # The two `array` functions order their arguments differently.
    if any(isinstance(x, np.dtype) and x.names for x in (*args[1:], kwargs.get("dtype"))) and args:
        args = (_as_bits(args[0]), *args[1:])
    return original(*args, **kwargs)


def _zeros(original: Original, shape: Any, dtype: Any, ctx: str) -> Any:
    if dtype != NUMPY_NAME:
        return original(shape, dtype, ctx)
    return invoke("_zeros", [], shape=shape, ctx=ctx, dtype=BFLOAT16).as_np_ndarray()
