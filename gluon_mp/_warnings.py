"""Warnings that are shown only once in a process."""

import warnings
from collections.abc import Callable

_given: set[str] = set()
#: Whether the settings are the flags of `gluon-mp run`, whose users may be unable to edit the
#: program. That command replaces this function.
flags_apply: Callable[[], bool] = bool


def warn_once(message: str, flags: str = "--target-dtype float32 runs it as stock does") -> None:
    """Shows a warning. Under `gluon-mp run` it adds `flags`, a remedy that needs no edit."""
    if message not in _given:
        _given.add(message)
        remedy = f" Without editing the program: {flags}." if flags_apply() else ""
        warnings.warn(f"gluon_mp: {message}{remedy}", stacklevel=3)


def forget_warnings() -> None:
    _given.clear()


def few(names: list[str]) -> str:
    """Joins the first five names with commas for a message, and says how many more there are."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
