"""The entry points of MXNet through which the native core runs on its engine."""

import ctypes

from mxnet import nd
from mxnet.base import _LIB, check_call

# The order is that of `Api` in _native/src/step/engine.cc.
_C_API = (
    "MXEnginePushSyncND",
    "MXNDArrayDetach",
    "MXNDArrayFree",
    "MXNDArrayGetData",
    "MXNDArrayGetDType",
    "MXNDArrayGetShapeEx64",
    "MXNDArrayGetStorageType",
    "MXNDArrayGetContext",
    "MXNDArrayToDLPack",
    "MXNDArrayCallDLPackDeleter",
)
# NDArray::Chunk::Reorder2Default. The C API can undo a blocked layout only by waiting on the
# engine, which a function that runs there cannot do.
_MAKE_PLAIN = "_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv"


def entry_points() -> ctypes.Array[ctypes.c_void_p]:
    functions = [getattr(_LIB, name) for name in _C_API] + [getattr(_LIB, _MAKE_PLAIN, None)]
    addresses = [ctypes.cast(function, ctypes.c_void_p) for function in functions]
    return (ctypes.c_void_p * len(addresses))(*addresses)


def empty_doubles(size: int, device_id: int) -> nd.NDArray:
    """`nd.empty` of float64 on a CPU, in a fifth of its time, which a small model's step feels."""
    handle, shape = ctypes.c_void_p(), ctypes.byref(ctypes.c_uint(size))
    check_call(_LIB.MXNDArrayCreateEx(shape, 1, 1, device_id, 0, 1, ctypes.byref(handle)))
    return nd.NDArray(handle)
