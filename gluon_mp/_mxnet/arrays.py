"""Facts about an NDArray, and operator calls that bypass every hook."""

import ctypes
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from mxnet import Context, nd
from mxnet import numpy as mxnp
from mxnet.base import _LIB, check_call
from mxnet.ndarray._internal import _imperative_invoke

from .. import _dtypes

_handles: dict[str, int] = {}


def dtype_of(array: nd.NDArray) -> str:
    code = ctypes.c_int()
    check_call(_LIB.MXNDArrayGetDType(array.handle, ctypes.byref(code)))
    return _dtypes.NAMES.get(code.value, "unknown")


def is_gpu(device: Context) -> bool:
    return bool(device.device_type == "gpu")


def is_on_cpu(array: nd.NDArray) -> bool:
    return not is_gpu(array.context)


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


class History(Enum):
    """An array's place in autograd's graph."""

    CONSTANT = auto()
    LEAF = auto()
    COMPUTED = auto()


def history_of(array: nd.NDArray) -> History:
    symbol = ctypes.c_void_p()
    if _LIB.MXAutogradGetSymbol(array.handle, ctypes.byref(symbol)):
        return History.CONSTANT
    name, found = ctypes.c_char_p(), ctypes.c_int()
    check_call(_LIB.MXSymbolGetName(symbol, ctypes.byref(name), ctypes.byref(found)))
    check_call(_LIB.MXSymbolFree(symbol))
    # Autograd names an array with a gradient "var3", and any other that it has met "null3".
    text = name.value or b""
    if text.startswith(b"null"):
        return History.CONSTANT
    return History.LEAF if text.startswith(b"var") else History.COMPUTED


def address_of(array: nd.NDArray) -> int:
    # A stock convolution that is still reading a weight may queue a change of its layout. The
    # first wait is for such readers, and the second for what they queued.
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
    array.wait_to_read()
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value or 0
