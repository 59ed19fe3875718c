"""Where casting applies. The state is each thread's own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet import autograd

from .._graph import marks
from .._policy.levels import active_policy
from .._policy.rules import Setting


class State(threading.local):
    def __init__(self) -> None:
        #: The Blocks whose forward is running, outermost first.
        self.blocks: list[mx.gluon.Block] = []
        #: The open `autocast` scopes.
        self.switches: list[bool] = []
        #: Told of each eager operator and compiled graph, by `explain` and the diagnosis.
        self.observer: Any = None


state = State()


def is_inside() -> bool:
    """Whether the running code is a model's, and not a data pipeline's or a metric's."""
    return bool(state.blocks or state.switches) or autograd.is_recording()


def setting(on_gpu: bool, in_model: bool = False) -> Setting:
    policy = active_policy()
    enabled = state.switches[-1] if state.switches else in_model or is_inside()
    return Setting(policy if policy and policy.casts else None, enabled, on_gpu)


@contextmanager
def autocast(enabled: bool = True) -> Iterator[None]:
    """A scope that turns casting on or off, for eager and hybridized code alike.

    With casting off nothing is narrowed, and an operator whose inputs are mixed runs in float32.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"autocast takes enabled=True or False, not {enabled!r}")
    state.switches.append(enabled)
    mark = f"{'on' if enabled else 'off'}:{len(state.switches)}"
    try:
        with mx.AttrScope(**{marks.SCOPE: mark}):
            yield
    finally:
        state.switches.pop()


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """`item` with `function` applied to all that its lists, tuples and dicts hold."""
    if isinstance(item, dict):
        changed = {key: map_leaves(function, value) for key, value in item.items()}
        if all(changed[key] is value for key, value in item.items()):
            return item
        result = item.copy()
        result.update(changed)
        return result
    if isinstance(item, list | tuple):
        values = [map_leaves(function, value) for value in item]
        if all(new is old for new, old in zip(values, item, strict=True)):
            return item
        return type(item)(*values) if hasattr(item, "_fields") else type(item)(values)
    return function(item)
