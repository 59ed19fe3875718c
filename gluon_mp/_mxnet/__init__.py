"""The import shim and every use of MXNet's private names."""

from .shim import import_mxnet

import_mxnet()
