"""Automatic mixed precision. A drop-in for `mxnet.contrib.amp`."""

from ._scaling import init_trainer, scale_loss, unscale
from ._setup import init, reset

__all__ = ["init", "init_trainer", "reset", "scale_loss", "unscale"]
