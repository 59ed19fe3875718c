"""Imports MXNet, or explains how to mend the installation."""

import importlib
import importlib.util
import sys
from importlib import metadata

import numpy as np

from . import cuda

_WHEELS = ("mxnet", "mxnet-cu112", "mxnet-cu117", "mxnet-cu110", "mxnet-cu102", "mxnet-native")
_INSTALL = "`pip install mxnet==1.9.1` (CPU) or `pip install mxnet-cu112==1.9.1` (GPU)"


def _is_installed(wheel: str) -> bool:
    try:
        metadata.distribution(wheel)
    except metadata.PackageNotFoundError:
        return False
    return True


def import_mxnet() -> None:
    wheels = [wheel for wheel in _WHEELS if _is_installed(wheel)]
    if len(wheels) > 1:
        raise ImportError(
            f"{' and '.join(wheels)} are installed together and have overwritten each other's "
            f"files. Run `pip uninstall -y {' '.join(wheels)}`, then {_INSTALL}."
        )
    if sys.modules.get("mxnet") is None and importlib.util.find_spec("mxnet") is None:
        raise ModuleNotFoundError(
            f"gluon_mp needs MXNet, which is not installed. Run {_INSTALL}.", name="mxnet"
        )
    if int(np.__version__.split(".")[0]) >= 2:
        raise ImportError(
            f"MXNet does not work with NumPy {np.__version__}. Run `pip install 'numpy<2'`."
        )
    # NumPy 1.24 removed these aliases. MXNet reads `bool` on import, and it and GluonCV's
    # R-CNNs, HRNets and metrics read all three later.
    if np.lib.NumpyVersion(np.__version__) >= "1.24.0":
        for alias in (bool, float, int):
            vars(np).setdefault(alias.__name__, alias)
    if "mxnet-cu112" in wheels and "mxnet" not in sys.modules:
        cuda.load_from_wheels()
    try:
        version = importlib.import_module("mxnet").__version__
    except OSError as error:
        if remedy := cuda.remedy(error):
            raise ImportError(remedy) from None
        raise
    if version != "1.9.1":
        raise ImportError(f"gluon_mp needs MXNet 1.9.1, but found {version}. Run {_INSTALL}.")
