"""Casts eager operators, by the table and the passes that compile a hybridized Block."""

import functools
from collections.abc import Sequence
from typing import Any

from mxnet import autograd, nd

from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALVES
from .._graph import symbols
from .._graph.compiler import Lowering, Target, lower, plan, warn_of_fallback
from .._graph.cpu_gaps import fill_cpu_gaps, has_cpu_gap
from .._graph.graph import VARIABLE, Source
from .._graph.layers import has_layer
from .._graph.stock import narrow_statistics
from .._mxnet.arrays import dtype_of, is_on_cpu
from .._mxnet.hooks import Call
from .._native import program
from .._policy.rules import Decision, Setting, decide, has_fp32_states, in_fp32, kind_of
from .._policy.table import BATCH_NORMS, GPU_KERNELS, IN_PLACE, KINDS, LOSS_HEADS, Kind
from . import handoff, loss_heads, scopes
from .casts import convert, is_native


def concerns(op: str, inputs: Sequence[nd.NDArray], values: Sequence[Any], out: Any) -> bool:
    """A quick test that lets most calls go straight to MXNet."""
    kind = KINDS.get(op)
    if kind is Kind.UNTOUCHED or op == "_zeros":
        return False
    dtypes = {dtype_of(x) for x in [*inputs, *_as_list(out)]}
    dtypes.update(value for value in values if isinstance(value, str) and value in HALVES)
    if BFLOAT16 in dtypes:  # no stock kernel can be trusted with it, in a model or not
        return True
    if not scopes.is_inside():
        # float16 is left to stock wherever it can run: all but a mixture, and a sum of squares.
        return FLOAT16 in dtypes and (op == "dot" or (FLOAT32 in dtypes and kind is Kind.WIDEST))
    if scopes.state.observer or op in LOSS_HEADS or not dtypes.isdisjoint(HALVES):
        return True
    policy = scopes.setting(False).policy
    return policy is not None and (kind is Kind.LOW or op in policy.low_ops)


def _as_list(arrays: Any) -> list[nd.NDArray]:
    return [] if arrays is None else [arrays] if isinstance(arrays, nd.NDArray) else list(arrays)


def run(call: Call) -> Any:
    observer = scopes.state.observer
    return observer.operator(call, _run) if observer else _run(call)


def _run(call: Call) -> Any:
    if any(x.stype != "default" for x in [*call.inputs, *_as_list(call.out)]):
        # Sparse kernels are fp32's alone.
        dense = [handoff.widened(x) if x.stype == "default" else x for x in call.inputs]
        return (call if KINDS.get(call.op) is Kind.CAST else call._replace(inputs=dense)).run()
    on_gpu = bool(call.inputs) and not is_on_cpu(call.inputs[0])
    setting = scopes.setting(on_gpu)
    if kind_of(call.op, call.attrs, setting.policy) is Kind.CAST:
        return _cast(call)
    if call.op == "_set_value":
        call = call._replace(op="_full", attrs={"value": call.attrs["src"]})
    dtypes = [dtype_of(x) for x in call.inputs]
    decision = decide(call.op, call.attrs, dtypes, setting, call.inputs[0].ndim if dtypes else None)
    results = None
    if has_layer(call.op) and not {decision.compute, *dtypes}.isdisjoint(HALVES):
        results = _run_native(call, setting) if is_native(call.inputs[0]) else None
    if results is None:
        if call.out is not None and _suits(call, decision):
            return call.run()
        results = _run_stock(call, decision, on_gpu)
    if call.out is None:
        return results if call.returns_list or len(results) > 1 else results[0]
    for result, out in zip(results, _as_list(call.out), strict=False):
        _write(result, out)
    return call.out


def _suits(call: Call, decision: Decision) -> bool:
    dtypes = [*decision.inputs, *(dtype_of(x) for x in [*call.inputs, *_as_list(call.out)])]
    return set(dtypes).isdisjoint(HALVES) and call.op not in LOSS_HEADS


def _write(result: nd.NDArray, out: nd.NDArray) -> None:
    dtype = dtype_of(out)
    if {dtype_of(result), dtype} <= set(FLOATS):
        result = handoff.cast(result, dtype)
    if result is out:
        return
    if autograd.is_recording() and dtype in HALVES and handoff.parameter_of(result) is None:
        result = handoff.use(result)
    convert(result, dtype, out)


def _cast(call: Call) -> Any:
    (x,) = call.inputs
    source, dtype = dtype_of(x), call.attrs.get("dtype", dtype_of(x))
    if call.out is not None:
        _write(x, _as_list(call.out)[0])
        return call.out
    if source == dtype or (call.op == "amp_cast" and source not in FLOATS):
        return _run(call._replace(op="_copy", attrs={})) if source in HALVES else call.run()
    return handoff.cast(x, dtype) if {source, dtype} <= set(FLOATS) else convert(x, dtype)


def _run_stock(call: Call, decision: Decision, on_gpu: bool) -> list[nd.NDArray]:
    """The operator in fp32 on rounded inputs, with rounded results; or a GPU's float16 kernel."""
    direct = on_gpu and call.op in GPU_KERNELS
    if call.op in BATCH_NORMS and any(dtype_of(x) in HALVES for x in call.inputs[3:]):
        raise narrow_statistics("this BatchNorm")
    if decision.compute in HALVES and is_native(call.inputs[0]):
        warn_of_fallback(call.op)
    inputs = []
    for x, dtype in zip(call.inputs, decision.inputs, strict=True):
        stored_as = dtype if direct else FLOAT32
        if dtype in FLOATS and scopes.state.blocks and handoff.parameter_of(x):
            x = handoff.cast_weight(x, dtype, stored_as)
        elif dtype in FLOATS:
            x = handoff.cast(handoff.cast(x, dtype), stored_as)
        inputs.append(x)
    if call.op in LOSS_HEADS and autograd.is_recording() and dtype_of(inputs[0]) == FLOAT32:
        inputs[0] = loss_heads.with_scaled_gradient(inputs[0])
    attrs = in_fp32(call.attrs)
    if not inputs and call.out is not None:  # a source takes its shape and device from `out`
        out = _as_list(call.out)[0]
        attrs = {**attrs, "ctx": str(out.context), "dtype": FLOAT32}
        wide = nd.empty(out.shape, out.context)
        return [call._replace(attrs=attrs, out=wide).run()]
    # An indexed assignment insists on writing to its first input, which is now a widened copy.
    out = inputs[:1] if call.op in IN_PLACE and call.out is not None else None
    if not on_gpu and has_cpu_gap(call.op, attrs):
        sources = tuple(Source(dtype_of(x), None) for x in inputs)
        results = [_stand_in(call.op, tuple(attrs.items()), sources, call.is_numpy)(*inputs)]
    else:
        results = call._replace(inputs=inputs, attrs=attrs, out=out, returns_list=True).run()
    count = 1 if has_fp32_states(call.op, on_gpu) else len(results)
    return [
        handoff.cast(x, decision.result) if i < count and dtype_of(x) in FLOATS else x
        for i, x in enumerate(results)
    ]


@functools.lru_cache(256)
def _stand_in(op: str, attrs: Any, sources: tuple[Source, ...], is_numpy: bool) -> nd.CachedOp:
    symbol = symbols.write(fill_cpu_gaps(symbols.read_operator(op, dict(attrs), sources, 1)))
    return nd.CachedOp(symbol.as_np_ndarray() if is_numpy else symbol)


def _run_native(call: Call, setting: Setting) -> list[nd.NDArray] | None:
    recording = autograd.is_recording()
    wanted = [recording and handoff.wants_gradient(x) for x in call.inputs]
    target = Target(setting, Lowering.NATIVE, autograd.is_training(), widen_outputs=False)
    sources = tuple(
        (Source(dtype_of(x), x.shape, wants_gradient=wants), x.ndim)
        for x, wants in zip(call.inputs, wanted, strict=True)
    )
    attrs_key = tuple(call.attrs.items())
    if any(not x.size for x in call.inputs):
        return None
    compiled = _compile(call.op, attrs_key, sources, target)
    if compiled is None:
        return None
    inputs = [handoff.use(x) if wants else x for x, wants in zip(call.inputs, wanted, strict=True)]
    attrs, order, count = compiled
    ticketed = any(wanted) and count == 1
    arrays = [inputs[i] for i in order]
    attrs = program.with_ticket(attrs) if ticketed else attrs
    results = Call(program.OPERATOR, arrays, attrs, None, call.is_numpy, True).run()
    if ticketed:
        result, ticket = results
        return [handoff.keep_ticket(result, ticket) if dtype_of(result) in HALVES else result]
    return [handoff.adopt(x) for x in results] if any(wanted) else results


@functools.lru_cache(4096)
def _compile(
    op: str,
    attrs: tuple[tuple[str, str], ...],
    sources: tuple[tuple[Source, int], ...],
    target: Target,
) -> tuple[dict[str, str], list[int], int] | None:
    """One operator as one program: its attributes, the order of its inputs, its output count."""
    settings = dict(attrs)
    if op in ("Concat", "_npi_concatenate", "add_n", "UpSampling", "stack", "_npi_stack"):
        settings["num_args"] = str(len(sources))
    count = int(settings.get("num_outputs", 1))
    if settings.get("state_outputs") in ("True", "true", "1"):
        count = 3 if settings["mode"] == "lstm" else 2
    if settings.get("output_mean_var") in ("True", "true", "1"):
        return None
    graph = symbols.read_operator(op, settings, [source for source, _ in sources], count)
    graph = lower(plan(graph, target), Lowering.NATIVE)
    last = graph.nodes[-1]
    if last.op != program.OPERATOR or any(value.node.op != VARIABLE for value in last.inputs):
        return None
    if graph.outputs != last.results:
        return None
    return last.attrs, [int(value.node.name) for value in last.inputs], count
