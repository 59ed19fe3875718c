"""Mixed-precision training for MXNet 1.9.1 and Gluon."""

from . import (
    _mxnet,  # noqa: F401  (first: it makes MXNet importable)
    optimizer,
)
from ._arrays import array, asnumpy, astype

__version__ = "0.1.0"

__all__ = ["array", "asnumpy", "astype", "optimizer"]
