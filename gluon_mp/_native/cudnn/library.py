"""Loads the library that has the operator. Its sources are in src/."""

import ctypes
from pathlib import Path

from mxnet import Context
from mxnet.base import _LIB

from ..._mxnet.registry import load_operators
from ..loader import once

#: Takes float16 NHWC data, gamma, beta, the running mean and variance, and with `ADD_RELU` a
#: residual. Its attributes are `eps`, `momentum` and `variant`. Its second output is private.
OPERATOR = "_gluon_mp_cudnn_batch_norm"
#: The values of `variant`, for norm(x), relu(norm(x)) and relu(norm(x) + residual).
NONE, RELU, ADD_RELU = "none", "relu", "add_relu"
#: The value of `variant` for norm(x) with the running statistics. It has no backward pass.
INFERENCE = "inference"
PATH = Path(__file__).with_name("libbatch_norm.so")


@once
def register() -> ctypes.CDLL | None:
    """Registers the operator with MXNet, which needs no GPU. None if it was not compiled."""
    if not PATH.exists():
        return None
    load_operators(str(PATH))
    library = ctypes.CDLL(str(PATH))
    library.gmp_load_cudnn.restype = ctypes.c_char_p
    return library


def load_cudnn(device: Context) -> str | None:
    """Prepares the operator to run on `device`. Returns the reason if that is impossible."""
    library = register()
    assert library, "no graph has the operator unless it is registered"
    error = library.gmp_load_cudnn(ctypes.c_void_p(_LIB._handle), device.device_id)
    return error.decode() if error else None
