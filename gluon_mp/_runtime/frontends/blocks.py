"""Casts and flushes at boundaries: calls of Blocks and decorated functions, `record`, and views."""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, nd
from mxnet.gluon import Block
from mxnet.gluon.loss import Loss
from mxnet.ndarray.numpy import _internal as _npi

from ..._arrays.casts import convert, widened
from ..._arrays.nesting import arrays_in, map_leaves
from ..._dtypes import FLOAT32, FLOATS, HALVES
from ..._ir import annotations
from ..._mxnet.arrays import dtype_of, invoke, is_on_cpu
from ..._mxnet.gluon import blocks
from ..._ops.dtype_rules import widest
from .. import scope
from ..launch import gradient_routing, input_specs
from ..lazy import materialize, pending
from . import hybrid
from .eager.trace import flush_readers

Original = Callable[..., Any]

#: Called with each outermost Block before it runs. At O2, `gluon-mp run` casts its parameters here.
on_model: Callable[[Block], None] | None = None
#: Called before `on_model`, with the Block's arguments too, for `gluon-mp run --explain`.
before_model: Callable[[Block, tuple[Any, ...]], None] | None = None
#: Numbers the calls of decorated functions, so that the compiler can pair arguments with results.
_calls = itertools.count(1)


def _is_floating(item: Any) -> bool:
    return isinstance(item, nd.NDArray) and item.stype == "default" and dtype_of(item) in FLOATS


def _is_float32(item: Any) -> bool:
    return id(item) in pending or (isinstance(item, nd.NDArray) and dtype_of(item) == FLOAT32)


def _edge(role: str, call: int, dtype: str | None) -> Callable[[Any], Any]:
    """A function that casts an array, or annotates a symbol for the precision pass to cast."""
    positions = itertools.count()

    def cross(item: Any) -> Any:
        if isinstance(item, mx.sym.Symbol) and len(item.list_outputs()) == 1:
            is_numpy = type(item) is not mx.sym.Symbol
            attribute = {annotations.EDGE: f"{role}:{call}:{next(positions)}"}
            annotated = mx.sym.identity(item.as_nd_ndarray(), attr=attribute)
            return annotated.as_np_ndarray() if is_numpy else annotated
        return convert(materialize(item), dtype) if dtype and _is_floating(item) else item

    return cross


def call_as(
    role: str, function: Original, args: Any, kwargs: Any, cast_back: bool, casts_arrays: bool
) -> Any:
    """Calls a function with its floating arguments cast. `role` is FLOAT, HALF or WIDEST."""
    dtypes = [dtype_of(x) for x in arrays_in((args, kwargs)) if _is_floating(x)]
    policy = scope.casting_policy()
    targets = {
        annotations.FLOAT: FLOAT32,
        annotations.HALF: policy.dtype if policy else None,
        annotations.WIDEST: widest(dtypes),
        annotations.BACK: widest(dtypes[:1]),
    }
    if not casts_arrays:
        targets = dict.fromkeys(targets)
    call = next(_calls)
    args, kwargs = map_leaves(_edge(role, call, targets[role]), (args, kwargs))
    with nullcontext() if role == annotations.HALF else scope.autocast(False):
        result = function(*args, **kwargs)
    return (
        map_leaves(_edge(annotations.BACK, call, targets[annotations.BACK]), result)
        if cast_back
        else result
    )


def _as_result(item: Any) -> Any:
    return widened(materialize(item))


def call_block(original: Original, block: Block, *args: Any) -> Any:
    """Around `Block.__call__`. The outermost Block's results are flushed, and made float32."""
    running = scope.thread.blocks
    if not running and (before_model or on_model):
        _before_outermost(block, args)
    # Widen a Loss's inputs first: some, like GluonCV's, cast labels to the predictions' dtype.
    if isinstance(block, Loss) and not all(map(_is_float32, args)):
        args = map_leaves(_edge(annotations.FLOAT, next(_calls), FLOAT32), args)
    if is_kept := blocks.is_kept(block):
        original = functools.partial(_call_kept, original)
    if not running:
        return _call_outermost(original, block, args, is_kept)
    running.append(block)
    try:
        return original(block, *args)
    finally:
        running.pop()


def _before_outermost(block: Block, args: tuple[Any, ...]) -> None:
    if before_model:
        before_model(block, args)
    if on_model:
        on_model(block)


def _call_kept(original: Original, *args: Any) -> Any:
    return call_as(annotations.FLOAT, original, args, {}, False, True)


def _call_outermost(original: Original, block: Block, args: tuple[Any, ...], is_kept: bool) -> Any:
    thread = scope.thread
    thread.model_inputs = args
    thread.blocks.append(block)
    try:
        # A launch returns float32 arrays. A kept Block's `original` has casts of its own.
        if not is_kept and (result := hybrid.repeat(block, args)) is not None:
            return result
        result = original(block, *args)
        scope.flush_trace()
        return map_leaves(_as_result, result)
    except BaseException:
        with suppress(Exception):  # the Block may have stored a deferred result
            scope.flush_trace()
        raise
    finally:
        thread.blocks.pop()
        thread.model_inputs, thread.has_safe_layers = (), False


def leave_recording(original: Original, manager: Any, *error: Any) -> None:
    """Around the exit of `record` or `pause`. Outside Blocks, it flushes deferred operators."""
    try:
        if not scope.thread.blocks:
            with suppress(Exception) if error[0] else nullcontext():
                scope.flush_trace()
    finally:
        original(manager, *error)


def mark_variables(original: Original, count: Any, handles: Any, requests: Any, *args: Any) -> Any:
    """Around `attach_grad`. Flushes earlier operators first, so that they get no gradient path."""
    size = getattr(count, "value", count)
    flush_readers(handles[:size])
    try:
        if not (status := original(count, handles, requests, *args)):
            gradient_routing.note_requests(handles[:size], requests[:size])
        return status
    finally:
        input_specs.note_new_gradients(handles[:size])


def after_deferred(original: Original, *args: Any) -> Any:
    """Around `seed` and `waitall`, which must come after the operators called before them."""
    scope.flush_trace()
    return original(*args)


def reshape(original: Original, x: nd.NDArray, *shape: Any, **options: Any) -> Any:
    value = pending.get(id(x))
    if (
        value
        and value.trace is scope.thread.trace
        and (views := value.trace.view(x, shape, options))
    ):
        return views[0]
    return view(original, x, *shape, **options)


def view(original: Original, x: nd.NDArray, *args: Any, **kwargs: Any) -> Any:
    """Takes a recorded view of a 16-bit array in float32, since stock's backward kernel runs."""
    dtype = FLOAT32 if id(x) in pending else dtype_of(x)
    is_recorded = dtype in HALVES and autograd.is_recording() and input_specs.wants_gradient(x)
    if not (is_recorded and is_on_cpu(x)):
        return original(x, *args, **kwargs)
    return convert(original(convert(x, FLOAT32), *args, **kwargs), dtype)


def tensordot(original: Original, a: Any, b: Any, axes: Any) -> Any:
    """Around `np.tensordot`, which bypasses `_imperative_invoke`. Calls its operator instead."""
    if not (scope.is_in_model() or dtype_of(a) in HALVES or dtype_of(b) in HALVES):
        return original(a, b, axes)
    if np.isscalar(axes):
        return _npi.tensordot_int_axes(a, b, axes)
    of_a, of_b = (tuple(np.ravel(each).astype(int).tolist()) for each in axes)
    if len(of_a) != len(of_b):
        return original(a, b, axes)  # it raises
    return _npi.tensordot(a, b, of_a, of_b)


def _in_float32(original: Original, *args: Any, **kwargs: Any) -> Any:
    if not scope.is_in_model():
        return original(*args, **kwargs)
    args, kwargs = map_leaves(_as_result, (args, kwargs))
    with scope.autocast(False):
        return map_leaves(widened, original(*args, **kwargs))


def call_function(original: Original, *args: Any) -> Any:
    """Around `autograd.Function.__call__`, which runs in float32 with casting off.

    If the gradient for a Function's `backward` is in one of oneDNN's layouts, stock makes a plain
    copy and frees it before `backward` has read it. Multiplying each result by 1 avoids the copy.
    """

    def shielded(y: Any) -> Any:
        is_exposed = _is_floating(y) and is_on_cpu(y) and autograd.is_recording()
        return invoke("_mul_scalar", [y], scalar=1) if is_exposed else y

    return map_leaves(shielded, _in_float32(original, *args))
