"""Finds and loads the build of the native core that suits this CPU."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from .._warnings import warn_once
from . import builds

_REINSTALL = (
    "Install g++, then reinstall gluon_mp with `pip install --force-reinstall --no-deps "
    "--no-cache-dir`"
)
Result = TypeVar("Result")


def instruction_set() -> str:
    """The fastest build that is installed and that this CPU runs, from `GLUON_MP_ISA` down."""
    names = list(builds.BUILDS)
    allowed = names[names.index(builds.chosen() or names[0]) :]
    usable = [name for name in builds.runnable() if name in allowed]
    return next((name for name in usable if _path_of(name).exists()), usable[0])


def _path_of(name: str) -> Path:
    folder = Path(os.environ.get("GLUON_MP_LIBRARY_DIR") or Path(__file__).parent)
    return folder.resolve() / f"libgluon_mp_{name}.so"


def library_path() -> Path:
    return _path_of(instruction_set())


def once(function: Callable[..., Result]) -> Callable[..., Result]:
    """As `functools.cache`, but threads that come together wait for the first one's call."""
    cached, lock = functools.cache(function), threading.Lock()

    @functools.cache
    def first(*args: Any) -> Result:
        with lock:
            return cached(*args)

    return first


@once
def _load() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    if not library_path().exists():
        root = Path(__file__).parents[2]
        if (root / "setup.py").exists() and not os.environ.get("GLUON_MP_LIBRARY_DIR"):
            return (
                f"gluon_mp was imported from its source folder, {root}, where the core is not "
                "compiled. To use an installed gluon_mp, start Python in another folder; or "
                "compile this one with `pip install -e .`"
            )
        return f"it was not compiled when gluon_mp was installed. {_REINSTALL}"
    try:
        # oneDNN's wheel installs outside the library search path; once loaded, its name resolves.
        files = metadata.files("onednn-cpu-gomp") or []
        for file in files:
            if file.name == "libdnnl.so.3":
                ctypes.CDLL(str(file.locate()))
        return ctypes.CDLL(str(library_path()))
    except (OSError, metadata.PackageNotFoundError) as error:
        return f"it failed to load ({error}). {_REINSTALL}"


def loaded() -> ctypes.CDLL:
    """The library, for a caller that has had it before."""
    library = _load()
    assert not isinstance(library, str)
    return library


def absence() -> str | None:
    """Why the native core is not in use, or None if it is."""
    if os.environ.get("GLUON_MP_NATIVE") == "0":
        return "GLUON_MP_NATIVE=0 turns it off"
    found = _load()
    return found if isinstance(found, str) else None


def library() -> ctypes.CDLL | None:
    """The native core, or None where the portable lowering has to serve."""
    if os.environ.get("GLUON_MP_NATIVE") == "0":
        return None
    loaded = _load()
    if isinstance(loaded, str):
        warn_once(
            f"running the portable lowering, which is slower than float32, without the native "
            f"core: {loaded}."
        )
        return None
    return loaded
