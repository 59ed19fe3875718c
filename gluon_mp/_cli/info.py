"""`gluon-mp info` prints what this machine and installation support."""

import argparse
import importlib.util
import platform
from collections.abc import Sequence

import mxnet as mx
import numpy as np

from .. import __version__
from .._native import loader, machine


def _facts() -> dict[str, str]:
    absence, gpus = loader.absence(), machine.gpu_count()
    threads, cores = machine.thread_count(), machine.core_count()
    widened = "16-bit storage, float32 arithmetic" if not absence else "emulated, and slow"
    hint = f"; set OMP_NUM_THREADS={cores} to use them all" if threads < cores else ""
    native = not absence and machine.has_native_bfloat16()
    return {
        "gluon_mp": __version__,
        "MXNet": mx.__version__,
        "Python, NumPy": f"{platform.python_version()}, {np.__version__}",
        "native core": f"absent: {absence}" if absence else f"loaded ({loader.instruction_set()})",
        "bfloat16 on the CPU": "native arithmetic" if native else widened,
        "float16 on the CPU": widened,
        "threads": f"{threads} on {cores} cores{hint}",
        "GPUs": f"{gpus} (float16 only)" if gpus else "none",
        "Horovod": "installed" if importlib.util.find_spec("horovod") else "not installed",
    }


def main(argv: Sequence[str]) -> None:
    argparse.ArgumentParser("gluon-mp info", description=__doc__).parse_args(argv)
    for label, fact in _facts().items():
        print(f"{label:<21}{fact}")
