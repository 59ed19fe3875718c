"""Applies the loss scale to loss heads: operators such as SoftmaxOutput.

A loss head computes its own gradient and ignores the incoming one, so scaling the loss does not
reach it. Instead, the compiler multiplies that gradient by a one-element array, which this module
fills with the loss scale before each backward pass.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from ..._arrays.casts import convert
from ..._dtypes import FLOAT32
from ..._mxnet.arrays import History, dtype_of, history_of, invoke, unrecorded
from . import single_use

#: Set by `amp.init` under automatic loss scaling. It runs each backward pass, and is called with a
#: function that runs one, followed by the arguments of `MXAutogradBackwardEx`.
auto_scaling: Any = None
#: The current loss scale, and the array that holds it on each device.
factor = 1.0
_arrays: dict[mx.Context, nd.NDArray] = {}
#: The id of the thread that opened it, for each open `scaled_by` scope.
_open_scopes: list[int] = []
#: Keeps one thread's forward pass from resetting the scale that another thread is just setting.
_lock = threading.RLock()


def is_scaled() -> bool:
    """Whether this thread is inside `scaled_by`, so that its loss is already scaled."""
    return threading.get_ident() in _open_scopes


def set_factor(value: float) -> None:
    global factor
    with _lock:
        if value != factor:
            factor = value
            with unrecorded():
                for array in _arrays.values():
                    invoke("_full", [], array, shape=(1,), value=value)


@contextmanager
def scaled_by(value: float) -> Iterator[None]:
    """Sets the scale. After the scope, it stays set until the next forward pass resets it to 1."""
    thread = threading.get_ident()
    _open_scopes.append(thread)
    try:
        set_factor(value)
        yield
    finally:
        _open_scopes.remove(thread)


@contextmanager
def scaled_for_pass(value: float) -> Iterator[None]:
    """Sets the scale, and restores the previous one after the scope."""
    before = factor
    try:
        with scaled_by(value):
            yield
    finally:
        set_factor(before)


def scale_on(ctx: mx.Context) -> nd.NDArray:
    """The array of the scale, as an input for a forward pass. The backward pass reads it later."""
    with _lock:
        if not _open_scopes:
            set_factor(1.0)
        if ctx not in _arrays:
            _arrays[ctx] = nd.full((1,), factor, ctx)
    return _arrays[ctx].detach()


def _with_scaled_gradient(x: nd.NDArray, op: str) -> nd.NDArray:
    """The values of `x`, whose gradient `op` multiplies or divides by the scale."""
    dtype = dtype_of(x)
    if dtype not in (FLOAT32, "float64"):
        return x
    finite = invoke("clip", [x], a_min=-3e38, a_max=3e38)  # inf - inf would be NaN
    zero = convert(invoke("elemwise_sub", [finite, finite.detach()]), FLOAT32)
    zero = convert(invoke(op, [zero, scale_on(x.context)]), dtype)
    zero = zero if x.ndim else invoke("_np_reshape", [zero], newshape=())
    return invoke("elemwise_add", [x.detach(), zero])


def run_unscaled(run: Callable[..., Any], arrays: Sequence[nd.NDArray]) -> Any:
    """Runs a graph that we have not compiled, such as a user's own `CachedOp`.

    The graph may contain a loss head, which we cannot scale. So gradients are unscaled as they
    enter the graph at its outputs, and scaled again as they leave it at its inputs.
    """
    if not (auto_scaling and autograd.is_recording()):
        return run(*arrays)
    wanted = {id(x): x for x in arrays if history_of(x) is not History.CONSTANT}
    can_scale = all(dtype_of(x) == FLOAT32 and x.stype == "default" for x in wanted.values())
    if can_scale:
        arrays = [
            _with_scaled_gradient(x, "broadcast_mul") if id(x) in wanted else x for x in arrays
        ]
    results = run(*arrays)
    single_use.note_unknown(results)
    if not can_scale:
        return results
    if isinstance(results, nd.NDArray):
        return _with_scaled_gradient(results, "broadcast_div")
    return [_with_scaled_gradient(y, "broadcast_div") for y in results]
