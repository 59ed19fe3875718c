"""Decorators that fix the dtype of a function's arguments, in eager and hybridized code."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from .._dtypes import FLOAT32
from .._graph import marks
from .._mxnet.arrays import dtype_of
from .._policy.rules import widest
from .._runtime import patch_table, scopes
from .._runtime.edges import calls, edge, is_floating

Function = Callable[..., Any]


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
        dtypes = [dtype_of(x) for x in scopes.arrays_in((args, kwargs)) if is_floating(x)]
        policy = scopes.setting(False).policy
        targets = {
            marks.FLOAT: FLOAT32,
            marks.HALF: policy.dtype if policy else None,
            marks.WIDEST: widest(dtypes),
            marks.BACK: widest(dtypes[:1]),
        }
        if not patch_table.are_installed():
            targets = dict.fromkeys(targets)
        call = next(calls)
        args, kwargs = scopes.map_leaves(edge(role, call, targets[role]), (args, kwargs))
        with nullcontext() if role == marks.HALF else scopes.autocast(False):
            result = function(*args, **kwargs)
        if not cast_back:
            return result
        return scopes.map_leaves(edge(marks.BACK, call, targets[marks.BACK]), result)

    return wrapper
