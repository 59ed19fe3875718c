"""Launches waiting work, and drops copies of weights, before MXNet changes what they have read.

These stand around MXNet's C functions, which every way of doing a thing from Python has to pass.
"""

from collections.abc import Callable, Iterable
from typing import Any

import mxnet as mx
from mxnet import nd

from .._mxnet.arrays import detached_from
from .._native import program
from . import known, weights
from .scopes import launch_waiting
from .state import runtime

Original = Callable[..., Any]


def _before_writing_to(handles: Iterable[Any]) -> None:
    trace = runtime.thread.trace
    if trace and any(map(trace.reads, handles)):
        trace.launch()
    weights.forget_copies()


def before_writing(arrays: Iterable[nd.NDArray]) -> None:
    _before_writing_to(x.handle for x in arrays)


def before_anything() -> None:
    launch_waiting()
    weights.forget_copies()


def writes_anything(original: Original, *args: Any) -> Any:
    before_anything()
    return original(*args)


def writes_first(original: Original, handle: Any, *args: Any) -> Any:
    _before_writing_to([handle])
    return original(handle, *args)


def marks_variables(original: Original, count: int, handles: Any, *args: Any) -> Any:
    _before_writing_to(handles)
    try:
        return original(count, handles, *args)
    finally:
        runtime.markings = next(runtime.clock)


def lends_memory(original: Original, *args: Any) -> Any:
    """Whoever has an array through DLPack may write to it at any time, unseen by the engine."""
    before_anything()
    known.distrust_versions()
    return original(*args)


def sets_recording(original: Original, *args: Any) -> Any:
    """Outside Blocks, nothing waits past the end of a recording."""
    thread = runtime.thread
    if not thread.blocks:
        launch_waiting()
        if not thread.switches:
            weights.end_pass()
    return original(*args)


def runs_backward(original: Original, count: int, heads: Any, *args: Any) -> Any:
    launch_waiting()
    if observer := runtime.thread.observer:
        observer.backward([detached_from(handle) for handle in heads])
    weights.before_backward(retains_graph=bool(getattr(args[3], "value", args[3])))
    status = original(count, heads, *args)
    try:
        mx.base.check_call(status)
    except mx.MXNetError as error:
        causes = f"_backward_{program.OPERATOR} is non-differentiable", "higher order gradients"
        if not (runtime.policy and any(cause in str(error) for cause in causes)):
            raise
        raise mx.MXNetError(
            "16-bit layers have no second derivative. Run the forward pass that a gradient "
            "penalty differentiates inside `with amp.autocast(False)`, on float32 parameters of "
            "a Block that is not hybridized."
        ) from error
    return status
