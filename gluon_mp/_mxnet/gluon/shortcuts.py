"""Quicker forms of the Python that MXNet runs around each eager operator and Block.

Stock makes a C call for each property of an array, and imports modules in each check of arguments.
The time saved here pays for our hooks, so that a model which gains nothing from 16 bits loses
nothing either. Each function wraps stock's own, and calls it for anything unusual, errors included.
"""

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from mxnet import Context, nd, np
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP

from ..storage import fields_at, short_shape

Original = Callable[..., Any]
_DENSE = nd.NDArray, np.ndarray


class _Allocation(ctypes.Structure):
    """`Storage::Handle` (include/mxnet/storage.h), with which an array's `Chunk` begins."""

    _fields_ = (
        ("address", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("device_type", ctypes.c_int),
        ("device_id", ctypes.c_int),
    )


_key_of = operator.attrgetter("device_type", "device_id")


def device(original: Original, array: nd.NDArray) -> Any:
    if not (chunk := fields_at(array.handle.value).chunk):
        return original(array)
    allocation = _Allocation.from_address(chunk)
    return Context(Context.devtype2str[allocation.device_type], allocation.device_id)


def device_key(array: nd.NDArray) -> tuple[int, int] | None:
    """An array's `Context` as its type's code and its number, which are quicker to compare."""
    chunk = fields_at(array.handle.value).chunk
    return _key_of(_Allocation.from_address(chunk)) if chunk else None


def dtype(original: Original, array: nd.NDArray) -> Any:
    fields = fields_at(array.handle.value)
    return _DTYPE_MX_TO_NP[fields.dtype] if fields.chunk else original(array)


def _check_of_arguments(wanted: type) -> Callable[..., None]:
    def check(original: Original, op: str, name: str, inputs: Sequence[Any], out: Any) -> None:
        for x in inputs if out is None else (*inputs, out):
            if type(x) is not wanted:
                return original(op, name, inputs, out)
        return None

    return check


#: Around the checks that an operator is not given arrays of the other API.
check_legacy_arguments, check_numpy_arguments = map(_check_of_arguments, _DENSE)


def assign(original: Original, array: nd.NDArray, key: Any, value: Any) -> None:
    """Around `NDArray.__setitem__`. `nd.array` ends in `array[:] = value`, with equal shapes."""
    is_whole = type(value) is numpy.ndarray and type(key) is slice and type(array) is nd.NDArray
    if is_whole and key.start is key.stop is key.step is None and value.shape == short_shape(array):
        return array._sync_copyfrom(value)
    return original(array, key, value)


def check_numpy_results(original: Original, results: Any) -> None:
    """Around the check that a Block in NumPy mode returns no legacy array."""
    if type(results) is not np.ndarray:
        original(results)


def describe_inputs(original: Original, inputs: Any) -> tuple[Any, ...]:
    """Around `_gather_type_ctx_info`: has a symbol, has an array, all devices, the first device."""
    if type(inputs) is list and inputs:
        devices = [x.ctx for x in inputs if type(x) in _DENSE]
        if len(devices) == len(inputs):
            return False, True, set(devices), devices[0]
    return original(inputs)
