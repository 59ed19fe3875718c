"""Warnings that are given once in a process."""

import warnings

_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(f"gluon_mp: {message}", stacklevel=3)


def forget_warnings() -> None:
    _given.clear()
