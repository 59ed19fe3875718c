"""Finds and loads the build of the native core that suits this CPU."""

import ctypes
import functools
import os
from importlib import metadata
from pathlib import Path

from .._warnings import warn_once

_AVX2 = {"avx2", "fma", "f16c"}
#: The builds, fastest first, and the CPU flags that each needs.
_NEEDS: dict[str, set[str]] = {
    "avx512": _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_bf16"},
    "avx2": _AVX2,
    "sse2": set(),
}


@functools.cache
def cpu_flags() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def allows_avx512() -> bool:
    """Whether oneDNN's limit on instructions, which the native core keeps to as well, does."""
    limit = os.environ.get("DNNL_MAX_CPU_ISA", "ALL").upper()
    return limit == "ALL" or limit.startswith("AVX512_CORE")


def instruction_set() -> str:
    """The fastest build that is installed and that this CPU runs, from `GLUON_MP_ISA` down."""
    names = list(_NEEDS)
    if (wanted := os.environ.get("GLUON_MP_ISA")) in names:
        names = names[names.index(wanted) :]
    flags = cpu_flags() if allows_avx512() else cpu_flags() - {"avx512f"}
    usable = (name for name in names if _NEEDS[name] <= flags and _path_of(name).exists())
    return next(usable, names[-1])


def _path_of(name: str) -> Path:
    folder = Path(os.environ.get("GLUON_MP_LIBRARY_DIR") or Path(__file__).parent)
    return folder.resolve() / f"libgluon_mp_{name}.so"


def library_path() -> Path:
    return _path_of(instruction_set())


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    if not library_path().exists():
        return "it was not compiled when gluon_mp was installed"
    try:
        # oneDNN's wheel installs outside the library search path; once loaded, its name resolves.
        files = metadata.files("onednn-cpu-gomp") or []
        for file in files:
            if file.name == "libdnnl.so.3":
                ctypes.CDLL(str(file.locate()))
        return ctypes.CDLL(str(library_path()))
    except (OSError, metadata.PackageNotFoundError) as error:
        return f"it failed to load ({error})"


def absence() -> str | None:
    """Why the native core is not in use, or None if it is."""
    if os.environ.get("GLUON_MP_NATIVE") == "0":
        return "GLUON_MP_NATIVE=0 turns it off"
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def library() -> ctypes.CDLL | None:
    """The native core, or None where the portable lowering has to serve."""
    if os.environ.get("GLUON_MP_NATIVE") == "0":
        return None
    loaded = _load()
    if isinstance(loaded, str):
        warn_once(
            f"running the portable lowering, which is slower than float32, without the native "
            f"core: {loaded}. Install g++, then reinstall gluon_mp with `pip install "
            "--force-reinstall --no-deps --no-cache-dir`."
        )
        return None
    return loaded
