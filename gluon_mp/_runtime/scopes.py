"""Where casting applies. The state is each thread's own."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import mxnet as mx
from mxnet import autograd, nd

from .._graph import marks
from .._graph.compiler import Lowering
from .._graph.graph import Graph
from .._mxnet.hooks import Call
from .._policy.levels import active_policy
from .._policy.rules import Setting


class Observer:
    """Looks on while a model runs. This one changes nothing."""

    def probe(self, graph: Graph) -> Graph:
        """A pass that runs on each compiled graph, once its dtypes are decided."""
        return graph

    def operator(self, call: Call, run: Callable[[Call], Any]) -> Any:
        return run(call)

    def graph(self, planned: Graph, lowering: Lowering, run: Callable[[Any], Any]) -> Any:
        """`run` takes None, or a function to call with each finished operator's name and type."""
        return run(None)


AnyObserver = TypeVar("AnyObserver", bound=Observer)


class State(threading.local):
    def __init__(self) -> None:
        #: The Blocks whose forward is running, outermost first.
        self.blocks: list[mx.gluon.Block] = []
        #: The open `autocast` scopes.
        self.switches: list[bool] = []
        self.observer: Observer | None = None


state = State()
# A DataLoader's worker is a copy of the thread that forked it, but is not in that thread's scopes.
os.register_at_fork(after_in_child=lambda: State.__init__(state))


@contextmanager
def observed_by(observer: AnyObserver) -> Iterator[AnyObserver]:
    previous, state.observer = state.observer, observer
    try:
        yield observer
    finally:
        state.observer = previous


def layer_name(op: str) -> str:
    """What to call an eager operator: by the Block whose forward called it."""
    return f"{state.blocks[-1].name} ({op})" if state.blocks else op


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


def arrays_in(item: Any) -> list[nd.NDArray]:
    if isinstance(item, dict | list | tuple):
        values = item.values() if isinstance(item, dict) else item
        return [array for value in values for array in arrays_in(value)]
    return [item] if isinstance(item, nd.NDArray) else []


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
