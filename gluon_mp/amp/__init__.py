"""Automatic mixed precision. A drop-in for `mxnet.contrib.amp`."""

from ._setup import init, reset

__all__ = ["init", "reset"]
