"""The plain numbers inside an optimizer and its learning-rate schedule."""

from typing import Any

import numpy as np


def numbers_of(thing: Any) -> dict[str, Any]:
    """An object's attributes that are numbers, text or None."""
    found = getattr(thing, "__dict__", {})
    kinds = (int, float, str, np.number, type(None))
    return {name: value for name, value in found.items() if isinstance(value, kinds)}


class Schedule:
    """Tells what a scheduler has changed in itself from how the user has set it up.

    Only the former is saved, so that a resumed run can be given a longer schedule.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._start = numbers_of(scheduler)

    def _start_of(self, scheduler: Any) -> dict[str, Any]:
        return self._start if scheduler is self._scheduler else {}

    def progress(self, scheduler: Any) -> dict[str, Any]:
        start = self._start_of(scheduler).items()
        return {name: v for name, v in numbers_of(scheduler).items() if (name, v) not in start}

    def resume(self, scheduler: Any, progress: dict[str, Any]) -> None:
        for name, value in {**self._start_of(scheduler), **progress}.items():
            setattr(scheduler, name, value)
