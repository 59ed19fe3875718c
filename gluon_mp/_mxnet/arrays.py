"""Facts about an NDArray, and operator calls that bypass every hook."""

import ctypes
from collections.abc import Sequence
from typing import Any

from mxnet import nd
from mxnet import numpy as mxnp
from mxnet.base import _LIB, check_call
from mxnet.ndarray._internal import _imperative_invoke

from .. import _dtypes

_handles: dict[str, int] = {}


def dtype_of(array: nd.NDArray) -> str:
    code = ctypes.c_int()
    check_call(_LIB.MXNDArrayGetDType(array.handle, ctypes.byref(code)))
    return _dtypes.NAMES.get(code.value, "unknown")


def operator_handle(op: str) -> int:
    if op not in _handles:
        handle = ctypes.c_void_p()
        check_call(_LIB.NNGetOpHandle(op.encode(), ctypes.byref(handle)))
        _handles[op] = handle.value or 0
    return _handles[op]


def invoke(op: str, inputs: Sequence[nd.NDArray], out: Any = None, **attrs: Any) -> Any:
    """Calls an operator as stock MXNet would. Results have the class of the first input."""
    is_numpy = bool(inputs) and isinstance(inputs[0], mxnp.ndarray)
    return _imperative_invoke(
        operator_handle(op), inputs, list(attrs), list(attrs.values()), out, is_numpy, False
    )
