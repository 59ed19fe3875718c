"""Compiles a hybridized Block for the inputs and the mode that it is called with."""

import functools
import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mxnet import autograd, nd
from mxnet.gluon import HybridBlock

from .._dtypes import HALVES
from .._graph import symbols
from .._graph.compiler import Lowering, Target, lower, plan
from .._graph.exported import exclude
from .._graph.graph import VARIABLE, Graph, Source
from .._graph.precision import LOSS_SCALE
from .._graph.programs import would_be_added_to
from .._mxnet.arrays import dtype_of, is_on_cpu
from .._mxnet.hooks import Traced
from .._native import program
from . import handoff, loss_heads, scopes
from .casts import guarded
from .exporting import ConvertedBlock

#: Compiled forms kept for a Block. Most graphs need two: for training and for inference.
_MOST_FORMS = 16


class _Facts(NamedTuple):
    """What a compiled form depends on, of one input."""

    dtype: str
    rank: int
    is_parameter: bool
    wants_gradient: bool
    is_sparse: bool


@dataclass
class Compiled:
    planned: Graph
    cached_op: nd.CachedOp
    #: For each input of `cached_op`, its position among the Block's; None for the loss scale.
    positions: list[int | None]
    #: The input shapes that it holds for, if it does not hold for all.
    shapes: list[tuple[int, ...]] | None


@dataclass
class _Forms:
    cached_op: nd.CachedOp
    by_key: dict[Any, Compiled] = field(default_factory=dict)


_forms: "weakref.WeakKeyDictionary[HybridBlock, _Forms]" = weakref.WeakKeyDictionary()


def forget_all() -> None:
    _forms.clear()


def run(traced: Traced, arrays: Sequence[nd.NDArray]) -> Any:
    on_gpu = not is_on_cpu(arrays[0])
    blocks, observer = scopes.state.blocks, scopes.state.observer
    setting = scopes.setting(on_gpu, in_model=True)
    conversion = traced.block.conversion if isinstance(traced.block, ConvertedBlock) else None
    if conversion:
        setting = replace(setting, policy=conversion.policy)
    recording = autograd.is_recording()
    facts = tuple(_facts(x, recording) for x in arrays)
    if not (setting.policy or observer or any(fact.dtype in HALVES for fact in facts)):
        return traced.run_stock(arrays)
    lowering = Lowering.GPU if on_gpu else Lowering.NATIVE if program.core() else Lowering.PORTABLE
    is_outermost = not blocks or blocks == [traced.block]
    target = Target(setting, lowering, autograd.is_training(), is_outermost)
    compiled = _compiled(traced, arrays, facts, target)
    taps = recording and lowering is Lowering.NATIVE
    hand_over = handoff.use if taps else lambda x: x if handoff.parameter_of(x) else guarded(x)
    arrays = [
        hand_over(x) if fact.wants_gradient else x for x, fact in zip(arrays, facts, strict=True)
    ]
    scale = loss_heads.scale_on
    inputs = [scale(arrays[0].context) if i is None else arrays[i] for i in compiled.positions]
    launch = functools.partial(traced.run, compiled.cached_op, inputs)
    results = observer.graph(compiled.planned, lowering, launch) if observer else launch(None)
    if taps and not is_outermost:
        return scopes.map_leaves(handoff.adopt, results)
    return results


@functools.cache
def _parameter_facts(dtype: str, wants_gradient: bool, is_sparse: bool) -> _Facts:
    return _Facts(dtype, 0, True, wants_gradient, is_sparse)


def _facts(x: nd.NDArray, recording: bool) -> _Facts:
    known = handoff.parameter_of(x)
    if known:
        return _parameter_facts(known.dtype, recording and known.wants_gradient, known.is_sparse)
    wants_gradient = recording and handoff.wants_gradient(x)
    return _Facts(dtype_of(x), x.ndim, False, wants_gradient, x.stype != "default")


def _compiled(
    traced: Traced, arrays: Sequence[nd.NDArray], facts: tuple[_Facts, ...], target: Target
) -> Compiled:
    forms = _forms.get(traced.block)
    if forms is None or forms.cached_op is not traced.cached_op:
        forms = _forms[traced.block] = _Forms(traced.cached_op)
    observer = scopes.state.observer
    key: Any = (facts, target, observer)
    compiled = forms.by_key.get(key)
    if compiled and compiled.shapes:
        key = (key, tuple(x.shape for x in arrays))
        compiled = compiled if list(key[1]) == compiled.shapes else forms.by_key.get(key)
    if compiled is None:
        if len(forms.by_key) >= _MOST_FORMS:
            del forms.by_key[next(iter(forms.by_key))]
        compiled = forms.by_key[key] = _compile(traced, arrays, facts, target)
    return compiled


@contextmanager
def _without_collections() -> Iterator[None]:
    """The passes make no cycles, and searching their nodes for some takes quadratic time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def _compile(
    traced: Traced, arrays: Sequence[nd.NDArray], facts: tuple[_Facts, ...], target: Target
) -> Compiled:
    names = traced.symbol.list_inputs()
    sources = {
        name: Source(fact.dtype, x.shape, fact.is_parameter, fact.wants_gradient, fact.is_sparse)
        for name, x, fact in zip(names, arrays, facts, strict=True)
    }
    graph, holds_sizes = symbols.read(traced.symbol, sources)
    if isinstance(traced.block, ConvertedBlock):
        graph = exclude(graph, traced.block.conversion.excluded)
    observer = scopes.state.observer
    planned = plan(graph, target, observer.probe if observer else None)
    lowered = lower(planned, target.lowering)
    position = {name: i for i, name in enumerate(names)}
    inputs = [node for node in lowered.nodes if node.op == VARIABLE]
    is_parameter = [bool(node.source and node.source.is_parameter) for node in inputs]
    # With static memory, MXNet runs operators in bulks that cannot be watched one by one.
    allows_static = not observer and not would_be_added_to(lowered)
    return Compiled(
        planned,
        traced.compile(symbols.write(lowered), is_parameter, allows_static),
        [None if node.name == LOSS_SCALE else position[node.name] for node in inputs],
        [x.shape for x in arrays] if holds_sizes else None,
    )
