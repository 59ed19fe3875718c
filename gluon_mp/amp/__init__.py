"""Automatic mixed precision. A drop-in for `mxnet.contrib.amp`."""

from ._functions import float_function, half_function, promote_function
from ._scaling import init_trainer, scale_loss, unscale
from ._scope import autocast
from ._setup import init, prepare, reset

__all__ = [
    "autocast",
    "float_function",
    "half_function",
    "prepare",
    "promote_function",
    "init",
    "init_trainer",
    "reset",
    "scale_loss",
    "unscale",
]
