"""Decorators that fix the dtype of a function's arguments, in eager and hybridized code."""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import mxnet as mx
from mxnet import nd

from .._dtypes import FLOAT32, FLOATS
from .._graph import marks
from .._mxnet.arrays import dtype_of
from .._policy.rules import widest
from . import _handoff, _hooks, _scope

Function = Callable[..., Any]
_calls = itertools.count()


def float_function(function: Function | None = None, *, cast_back: bool = False) -> Function:
    """Runs a function, or a Block's forward, in float32 with casting off.

    With `cast_back`, its results take the dtype of its first floating argument.
    """
    if function is None:
        return functools.partial(float_function, cast_back=cast_back)
    return _decorate(function, marks.FLOAT, cast_back)


def half_function(function: Function) -> Function:
    """Casts a function's floating arguments to the target dtype."""
    return _decorate(function, marks.HALF, False)


def promote_function(function: Function) -> Function:
    """Casts a function's floating arguments to the widest of them, and runs it with casting off."""
    return _decorate(function, marks.WIDEST, False)


def _decorate(function: Function, role: str, cast_back: bool) -> Function:
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"decorate a function or a Block's forward method, not {function!r}")

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        dtypes: list[str] = []
        _scope.map_leaves(lambda x: _is_floating(x) and dtypes.append(dtype_of(x)), (args, kwargs))
        policy = _scope.setting(False).policy
        targets = {
            marks.FLOAT: FLOAT32,
            marks.HALF: policy.dtype if policy else None,
            marks.WIDEST: widest(dtypes),
        }
        call = next(_calls)
        args, kwargs = _scope.map_leaves(_edge(role, call, targets[role]), (args, kwargs))
        with nullcontext() if role == marks.HALF else _scope.autocast(False):
            result = function(*args, **kwargs)
        if not cast_back:
            return result
        return _scope.map_leaves(_edge(marks.BACK, call, widest(dtypes[:1])), result)

    return wrapper


def _is_floating(item: Any) -> bool:
    return isinstance(item, nd.NDArray) and item.stype == "default" and dtype_of(item) in FLOATS


def _edge(role: str, call: int, dtype: str | None) -> Callable[[Any], Any]:
    """Casts an array. A symbol's dtype is not known yet, so it is marked for the precision pass."""
    positions = itertools.count()

    def convert(item: Any) -> Any:
        if isinstance(item, mx.sym.Symbol) and len(item.list_outputs()) == 1:
            is_numpy = type(item) is not mx.sym.Symbol
            mark = {marks.EDGE: f"{role}:{call}:{next(positions)}"}
            marked = mx.sym.identity(item.as_nd_ndarray(), attr=mark)
            return marked.as_np_ndarray() if is_numpy else marked
        if dtype and _is_floating(item) and _hooks.are_installed():
            return _handoff.cast(item, dtype)
        return item

    return convert
