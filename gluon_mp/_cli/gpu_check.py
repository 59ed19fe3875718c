"""Checks whether the installed MXNet can use the GPUs that `nvidia-smi` reports."""

import csv
import ctypes
import os
import shutil
import subprocess
from typing import NamedTuple

import mxnet as mx
from mxnet.base import _LIB

#: The major compute capabilities that MXNet's wheels run on. They have binaries for sm_50, 60, 70,
#: 80 and 86 and no PTX, and a binary also runs on later GPUs with the same major version.
_MAJOR_VERSIONS = ("5", "6", "7", "8")


class Card(NamedTuple):
    name: str
    capability: str
    driver: str

    @property
    def is_supported(self) -> bool:
        return self.capability.partition(".")[0] in _MAJOR_VERSIONS


def cards() -> list[Card]:
    """Lists the GPUs with `nvidia-smi`. Empty if that is missing, or too old for the query."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    query = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    rows = csv.reader(answer.stdout.splitlines(), skipinitialspace=True)
    return [Card(*row) for row in rows if answer.returncode == 0 and len(row) == 3]


def problems(found: list[Card], usable: int) -> list[str]:
    """Explains why MXNet cannot use the GPUs in `found`, and how to fix that.

    `usable` is the number of GPUs that MXNet itself reports.
    """
    notes = [
        f"MXNet's wheels have no kernels for {card.name} (compute capability {card.capability}), "
        "only for 5.0 to 8.9. Hide the card with CUDA_VISIBLE_DEVICES, or build MXNet 1.9.1 for it."
        for card in found
        if not card.is_supported
    ]
    notes += _driver_problems() if found or usable else []
    if notes or usable or not found:
        return notes
    if not mx.runtime.Features().is_enabled("CUDA"):
        return [
            "This MXNet is the CPU-only build. To use the card, run `pip uninstall -y mxnet` and "
            "install gluon_mp's [gpu] extra."
        ]
    return ["MXNet sees no GPU. Check CUDA_VISIBLE_DEVICES."]


def _driver_problems() -> list[str]:
    """MXNet compiles fused operators with NVRTC, whose output an older driver cannot load."""
    if not hasattr(_LIB, "nvrtcVersion"):
        return []
    driver, major, minor = (ctypes.c_int() for _ in range(3))
    _LIB.cudaDriverGetVersion(ctypes.byref(driver))
    _LIB.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    supported = driver.value // 1000, driver.value % 1000 // 10
    if supported >= (major.value, minor.value):
        return []
    remedy = "Update the driver"
    if supported[0] == major.value:  # CUDA's other libraries run on any driver of that series
        if os.environ.get("MXNET_USE_FUSION") == "0":
            return []
        remedy += ", or set MXNET_USE_FUSION=0"
    return [
        f"The driver supports CUDA {supported[0]}.{supported[1]}, but MXNet compiles its fused "
        f"kernels with the installed NVRTC, which needs CUDA {major.value}.{minor.value}. {remedy}."
    ]
