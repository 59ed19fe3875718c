"""Raises an error when a program reads gradients that a wrong loss scale has spoiled.

If a backward pass overflows or underflows and cannot be repeated, its gradients are set to NaN, so
that a Trainer skips the step. Until they are overwritten, any operator or copy to NumPy that reads
their memory raises, however the program obtained the array.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from mxnet import nd

from .._mxnet.arrays import unrecorded
from .._mxnet.patches import Hold
from .._mxnet.registry import name_of_handle
from .._mxnet.storage import chunk_of, holders_of
from .._runtime import install
from .._runtime.lazy import is_deferred
from . import finite

#: The operators that `zero_grad` uses. They do not read their input's values, so they are allowed.
_ONLY_WRITE = frozenset({"reset_arrays", "zeros_like", "_np_zeros_like"})
#: Stop watching a gradient that is still NaN after this many backward passes. It stays NaN.
_PASSES = 100
Function = TypeVar("Function", bound=Callable[..., Any])


class _Thread(threading.local):
    may_read = False


_thread = _Thread()
#: By the address of its storage: the gradient, the error message, and the passes left to watch it.
_gradients: dict[int, tuple[nd.NDArray, str, int]] = {}
_holds: list[Hold] = []


def forbid_reads(gradients: Iterable[nd.NDArray], message: str) -> None:
    """Makes reading these NaN gradients raise FloatingPointError with `message`."""
    _gradients.update({chunk_of(x.handle): (x, message, _PASSES) for x in gradients})
    _holds[:] = [install.hold(*_PATCHES)]


def after_pass() -> None:
    """Stops watching the gradients that are overwritten, unreachable, or watched long enough."""
    for chunk, (x, message, left) in list(_gradients.items()):
        if left and holders_of(x) > 1 and _is_nan(x):
            _gradients[chunk] = x, message, left - 1
        else:
            _gradients.pop(chunk, None)
    if not _gradients:
        _holds.clear()


def forget_all() -> None:
    _gradients.clear()
    _holds.clear()


def may_read(function: Function) -> Function:
    """Lets a function read the invalid gradients. It must check for NaN, as our step does."""

    @functools.wraps(function)
    def reading(*args: Any, **kwargs: Any) -> Any:
        before, _thread.may_read = _thread.may_read, True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.may_read = before

    return cast(Function, reading)


@may_read
def _is_nan(x: nd.NDArray) -> bool:
    with unrecorded():
        return math.isnan(finite.norm([x]))


def _refuse(handles: Iterable[Any]) -> None:
    for chunk in () if _thread.may_read else map(chunk_of, handles):
        if entry := _gradients.get(chunk):
            if _is_nan(entry[0]):
                raise FloatingPointError(entry[1])
            _gradients.pop(chunk, None)


def _invoke(original: Callable[..., Any], operator: int, inputs: Any, *rest: Any) -> Any:
    if name_of_handle(operator) not in _ONLY_WRITE:
        _refuse(x.handle for x in inputs if not is_deferred(x))  # `handle` would flush its trace
    return original(operator, inputs, *rest)


def _copy_to_host(original: Callable[..., Any], handle: Any, *rest: Any) -> Any:
    _refuse([handle])
    return original(handle, *rest)


_PATCHES = install.array_reads(_invoke, _copy_to_host)
