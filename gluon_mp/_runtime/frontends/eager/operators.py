"""Intercepts every eager operator call, and sends it on the route that `dispatch` picks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mxnet import autograd, nd

from ...._arrays.nesting import arrays_in
from ...._dtypes import BFLOAT16, CODES, FLOAT32, HALVES
from ...._ir.graph import Role
from ...._mxnet.arrays import (
    NUMPY_BFLOAT16,
    Call,
    History,
    call_operator,
    dtype_of,
    history_of,
    is_on_cpu,
    is_stock_invoke,
    operator_handle,
)
from ...._mxnet.compat import attribute_text
from ...._mxnet.gluon import blocks
from ...._mxnet.gluon.buffers import is_buffer
from ...._mxnet.gluon.sync_norms import SYNC_NORM, refuse_deadlock
from ...._mxnet.registry import name_of_handle, operator_symbol
from ...._mxnet.storage import fields_at
from ...._native import program
from ...._ops import BATCH_NORMS, CONVOLUTIONS, LAYER_PRODUCTS, LOSS_HEADS, PRODUCTS
from ... import scope, statistics
from ...launch.input_specs import parameter_of, tracked, tracked_arrays
from ...launch.launch import tally
from ...lazy import is_deferred, materialize, pending
from . import immediate, stock_faults, trace
from .dispatch import TOO_SMALL, Route, Situation, dispatch
from .templates import Shape, Template

#: A matmul with fewer multiplications gains less than a launch costs, so stock runs it.
SMALLEST_PRODUCT = 1 << 21
#: The operators that may leave stock's route even when all their inputs are float32.
_NOTABLE = PRODUCTS | LOSS_HEADS | stock_faults.OPERATORS | {SYNC_NORM}
#: Those of them whose route depends on more than their size and `stock_faults.applies`.
_NEVER_QUICK = CONVOLUTIONS | LOSS_HEADS | {"RNN", SYNC_NORM}
_SQUARES = {"_power_scalar": "square", "_npi_power_scalar": "_npi_square"}
_HALF_CODES, _HALF_NAMES = {CODES[name] for name in HALVES}, {*HALVES, NUMPY_BFLOAT16}


def invoke(
    original: Callable[..., Any],
    handle: int,
    inputs: Sequence[nd.NDArray],
    keys: list[str],
    values: list[Any],
    out: Any,
    is_numpy: bool,
    returns_list: bool,
) -> Any:
    """Around `_imperative_invoke`, through which every generated operator function calls MXNet."""
    op, thread, policy = name_of_handle(handle), scope.thread, scope.active_policy()
    stock = call_operator if is_stock_invoke(original) else original
    if op in BATCH_NORMS:
        _note_statistics(inputs[3:])
    elif op in _SQUARES and _is_square(inputs, keys, values):
        op, keys, values = _SQUARES[op], [], []
        handle = operator_handle(op)
    # The quick way to stock, for the many calls that `dispatch` would send there anyway.
    if not (thread.observer or (policy and policy.low_ops)):
        for x in inputs:
            if id(x) in pending or fields_at(x.handle.value).dtype in _HALF_CODES:
                break
        else:
            is_plain = out is None and op not in _NOTABLE and "dtype" not in keys
            if is_plain or _gains_nothing(op, inputs, keys, values, out):
                return stock(handle, inputs, keys, values, out, is_numpy, returns_list)
    if is_numpy and "dtype" in keys:
        values = [BFLOAT16 if str(value) == NUMPY_BFLOAT16 else value for value in values]
    if op == "_zeros":  # stock's works in every dtype
        return stock(handle, inputs, keys, values, out, is_numpy, returns_list)
    attrs = dict(zip(keys, map(attribute_text, values), strict=True))
    call = Call(op, inputs, attrs, out, is_numpy, returns_list)
    if op == SYNC_NORM and scope.casting_policy() and is_on_cpu(inputs[0]) and program.core():
        refuse_deadlock(attrs)
    # Autograd must record the deferred reads of an array before it records a write to it.
    if thread.trace and any(id(x) in thread.trace.arrays for x in arrays_in(out)):
        thread.trace.flush()

    situation, weights = _describe(call)
    route, why = dispatch(situation)
    if route is Route.DEFER:
        if results := trace.defer_call(call, [x for x in weights if not tracked(x)]):
            return results if returns_list or len(results) > 1 else results[0]
        route, why = dispatch(situation._replace(can_defer=False))
    if situation.has_deferred_input:
        _flush_for(call)
    if why and route is Route.STOCK and op in PRODUCTS and situation.policy:
        tally[why].add(op)
    run = immediate.run if route is Route.RUN_NOW else stock_faults.run
    if why and thread.observer:
        return thread.observer.operator(call, run, why)
    if route is Route.RUN_NOW or (policy and stock_faults.applies(op, inputs, attrs)):
        return run(call)
    return stock(handle, inputs, keys, values, out, is_numpy, returns_list)


def _is_square(inputs: Sequence[nd.NDArray], keys: list[str], values: list[Any]) -> bool:
    """Whether a model's power is `x ** 2`. `square` gives the same bits, without calling `powf`."""
    policy, exponent = scope.casting_policy(), dict(zip(keys, values, strict=True)).get("scalar")
    if not policy or policy.low_ops or scope.thread.observer or str(exponent) not in ("2", "2.0"):
        return False
    is_dense = len(inputs) == 1 and not isinstance(inputs[0], nd.sparse.BaseSparseNDArray)
    return is_dense and _dtype_of(inputs[0]) == FLOAT32 and scope.is_in_model()


def _note_statistics(arrays: Sequence[nd.NDArray]) -> None:
    """Makes a skipped step restore a BatchNorm's statistics that are not declared as such."""
    for param in map(parameter_of, arrays):
        if param is not None and not is_buffer(param) and autograd.is_training():
            statistics.note_auxiliary([param])
            statistics.before_use(param)


def _gains_nothing(
    op: str, inputs: Sequence[nd.NDArray], keys: list[str], values: list[Any], out: Any
) -> bool:
    """True if stock must run this call, whose inputs are not deferred or 16-bit. Else unsure."""
    if "dtype" in keys and str(values[keys.index("dtype")]) in _HALF_NAMES:
        return False
    if out is not None:
        for x in (out,) if isinstance(out, nd.NDArray) else arrays_in(out):
            if scope.thread.trace or _dtype_of(x) in HALVES:
                return False
    if op not in _NOTABLE:
        return True
    attrs = dict(zip(keys, map(attribute_text, values), strict=True))
    if stock_faults.applies(op, inputs, attrs):
        return False
    if op in PRODUCTS and trace.was_slower(inputs):
        return True
    if op in _NEVER_QUICK:
        return False
    if op not in PRODUCTS:
        return True
    policy = scope.casting_policy()
    if not policy or policy.fp32_ops or policy.conditional_fp32_ops or scope.thread.autocasts:
        return False  # `dispatch` has another reason to give
    if not _is_small(op, tuple(attrs.items()), _shapes_of(inputs), SMALLEST_PRODUCT):
        return False
    if op not in tally.get(TOO_SMALL, ()) and scope.is_in_model():
        tally[TOO_SMALL].add(op)
    return True


def _shapes_of(arrays: Sequence[nd.NDArray]) -> tuple[Shape, ...]:
    return tuple([tracked_arrays.get(id(x), x).shape for x in arrays])


def _dtype_of(x: nd.NDArray) -> str:
    if id(x) in pending:
        return FLOAT32
    entry = tracked_arrays.get(id(x))
    return entry.dtype if entry else dtype_of(x)


def _describe(call: Call) -> tuple[Situation, list[nd.NDArray]]:
    """The situation of a call, and those of its operands that are a layer's weight."""
    op, thread, policy = call.op, scope.thread, scope.casting_policy()
    attrs = tuple(call.attrs.items())
    dtypes = tuple(map(_dtype_of, [*call.inputs, *arrays_in(call.out)]))
    dtypes += (call.attrs["dtype"],) if "dtype" in call.attrs else ()
    if not scope.is_in_model():
        return Situation(op, attrs, dtypes, policy), []
    is_wanted = thread.observer is not None and op in thread.observer.wants
    weights: list[nd.NDArray] = []
    is_small = needs_core = False
    if policy and op in PRODUCTS:
        needs_core = stock_faults.needs_core(call)
        shapes = _shapes_of(call.inputs)
        is_small = op not in policy.low_ops and _is_small(op, attrs, shapes, SMALLEST_PRODUCT)
        if needs_core:
            weights = [call.inputs[1]]
        elif not is_small or thread.trace or set(dtypes) != {FLOAT32}:
            weights = _weights_in(call)  # else the call goes to stock whatever its operands are
    situation = Situation(
        op,
        attrs,
        dtypes,
        policy,
        in_model=True,
        in_block=bool(thread.blocks),
        is_enabled=scope.is_enabled(in_model=True),
        can_defer=call.out is None and bool(call.inputs) and not is_wanted,
        has_deferred_input=thread.trace is not None and any(map(is_deferred, call.inputs)),
        has_weight=bool(weights),
        repeats_weight=trace.repeats(weights),
        is_small=is_small,
        needs_core=needs_core,
    )
    return situation, weights


def _flush_for(call: Call) -> None:
    """Computes a call's deferred inputs, and tells the guard which operator will read them."""
    scope.thread.reader = call.op
    try:
        for x in call.inputs:
            materialize(x)
    finally:
        scope.thread.reader = ""


def _weights_in(call: Call) -> list[nd.NDArray]:
    """The operands of a matmul or a convolution that are a layer's weight."""
    running = scope.thread.blocks
    if running and blocks.is_fixed_loss(running[-1]):
        return []
    found = []
    for position, x in enumerate(call.inputs[:2]):
        is_its_weight = position == 1 and call.op in LAYER_PRODUCTS
        if entry := tracked(x):
            role = entry.role()
            is_weight = role is Role.WEIGHT or (role is Role.FROZEN and is_its_weight)
        elif is_deferred(x):
            is_weight = False
        elif running:  # a layer may compute its weight, as a spectral norm and an RNN do
            is_weight = is_its_weight and blocks.has_own_weights(running[-1])
        else:  # a model without Blocks, whose weights are arrays with `attach_grad`
            is_weight = history_of(x) is History.LEAF
        if is_weight:
            found.append(x)
    if running and not found:  # a Block may use such arrays too, but its arguments are data
        data = set(map(id, arrays_in(scope.thread.model_inputs)))
        others = [x for x in call.inputs[:2] if not (id(x) in data or is_deferred(x) or tracked(x))]
        return [x for x in others if history_of(x) is History.LEAF]
    return found


@functools.lru_cache(1024)
def _is_small(op: str, attrs: Any, shapes: tuple[Shape, ...], smallest: int) -> bool:
    if op in CONVOLUTIONS:  # stock would compile a kernel for each shape, and never free it
        return False
    product = _product(op, attrs, len(shapes))
    return product is None or product.multiplications(shapes) < smallest


@functools.lru_cache(1024)
def _product(op: str, attrs: Any, count: int) -> Template | None:
    symbol = operator_symbol(op, dict(attrs), count, op)
    return None if symbol is None else Template(symbol)
