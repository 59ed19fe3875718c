"""What the trainers of one process have to know of each other."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

# Stock trainers number their keys from 0, and MXNet's choice of a server overflows at 215,000.
_FIRST_KEY = 50_000


@dataclass
class Peers:
    """It outlasts `amp.reset`, as trainers and the keys on a kvstore's servers do."""

    #: The steppers that are alive. One loss may reach the parameters of any of them.
    steppers: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    #: The checked steps of all trainers so far, and how many of those were skipped.
    steps: int = 0
    skipped_steps: int = 0
    _keys_taken: Counter[str] = field(default_factory=Counter)

    def reserve_keys(self, kind: str, count: int) -> int:
        """The first of `count` keys of their own, alike on ranks that start trainers alike."""
        self._keys_taken[kind] += count
        return _FIRST_KEY + self._keys_taken[kind] - count


PEERS = Peers()
