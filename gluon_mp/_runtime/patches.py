"""Replaces attributes of MXNet's modules and classes in a way that can be undone."""

import functools
import threading
from collections.abc import Callable
from typing import Any

_INHERITED = object()


class Patches:
    """A set of replacements that come off together."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _INHERITED)))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Routes calls of `owner.name(...)` through `around(original, ...)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.replace(owner, name, wrapper)

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


# One set for the package, because hooks on the same method must come off in reverse order.
_patches = Patches()
_installed: set[Callable[[Patches], None]] = set()
_lock = threading.Lock()


def install_once(installer: Callable[[Patches], None]) -> None:
    with _lock:
        if installer not in _installed:
            installer(_patches)
            _installed.add(installer)


def is_installed(installer: Callable[[Patches], None]) -> bool:
    return installer in _installed


def remove_all() -> None:
    with _lock:
        _patches.undo()
        _installed.clear()
