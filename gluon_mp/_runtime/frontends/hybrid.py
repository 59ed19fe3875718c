"""The front end for hybridized Blocks: launches our graph in place of MXNet's `CachedOp`."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mxnet import autograd, current_context, nd
from mxnet.gluon import HybridBlock

from ..._arrays.casts import widened
from ..._compiler import exported
from ..._dtypes import HALVES
from ..._mxnet import cached_ops
from ..._mxnet.arrays import dtype_of
from ..._mxnet.gluon import blocks, graph_inputs
from ..._mxnet.gluon.shortcuts import device_key
from ..._warnings import warn_once
from .. import block_flags, lazy, scope, statistics
from ..launch import loss_heads
from ..launch.launch import Model, launch
from ..launch.repeat import Repeats
from .eager import trace
from .eager.templates import Template, template_of_graph
from .exporting import ConvertedBlock


class Traced:
    """A hybridized Block as MXNet has traced it."""

    def __init__(self, block: HybridBlock, kept: frozenset[int], stock: nd.CachedOp) -> None:
        self.block: Callable[[], Any] = weakref.ref(block)
        #: The ids of its descendants that had the `keep_fp32` flag when it was traced.
        self.kept, self.flags_version = kept, block_flags.version
        #: MXNet's own `CachedOp`. If the Block has another one, it has been traced again.
        self.stock = stock
        self.inputs = graph_inputs.GraphInputs(block)
        params = graph_inputs.parameters(block)
        auxiliary = set(blocks.traced_symbol(block)[0].list_auxiliary_states())
        statistics.note_auxiliary(param for param in params if param.name in auxiliary)
        self.statistics = statistics.Group(params)
        #: What `inputs.identity` gave at the last call, and the launches on those arrays by device.
        self._repeats: tuple[Any, dict[Any, Repeats]] = None, {}

    def repeats(self, block: HybridBlock, device: Any) -> Repeats | None:
        """The earlier launches on the arrays that the Block's parameters have now."""
        identity, (known, by_device) = self.inputs.identity(block), self._repeats
        if identity is None:
            return None
        if identity != known:
            self._repeats = _, by_device = identity, {}
        return by_device.get(device) or by_device.setdefault(device, Repeats(self.inputs.places))

    @functools.cached_property
    def model(self) -> Model:
        block = self.block()
        conversion = block.conversion if isinstance(block, ConvertedBlock) else None
        symbol, flags = blocks.traced_symbol(block)[0], blocks.hybridize_flags(block)
        return Model(symbol, cached_ops.is_numpy(self.stock), flags, conversion)

    @functools.cached_property
    def is_quantized(self) -> bool:
        """Whether stock has made it an int8 model, which is quickest on stock's own kernels."""
        return exported.is_quantized(self.model.symbol)

    @functools.cached_property
    def template(self) -> Template | None:
        """The whole graph as one step of an eager parent's trace; None if it cannot be deferred."""
        return None if self.model.conversion else template_of_graph(self.model.symbol)

    @functools.cached_property
    def plain(self) -> nd.CachedOp:
        symbol = exported.plain(self.model.symbol)
        return cached_ops.create(
            symbol, {}, [False] * len(symbol.list_inputs()), self.model.is_numpy
        )


class _Thread(threading.local):
    #: The hybridized Block that is gathering its inputs, and is about to call its `CachedOp`.
    caller: tuple[Traced | None, Repeats | None] = None, None


thread = _Thread()
traces: weakref.WeakKeyDictionary[HybridBlock, Traced] = weakref.WeakKeyDictionary()


def call_block(original: Callable[..., Any], block: HybridBlock, *args: Any) -> Any:
    """Around `HybridBlock._call_cached_op`, which checks the arguments and gathers the arrays."""
    traced = _traced(block, args)
    if traced.statistics and autograd.is_training():
        traced.statistics.before_pass()
    device = current_context()
    repeats = traced.repeats(block, (device.device_typeid, device.device_id))
    is_repeatable = repeats and not (blocks.op_hook(block) or _template_to_defer(traced))
    if repeats and is_repeatable and (data := traced.inputs.data(block, args)):
        scope.flush_trace()
        if results := repeats.run(traced.model, data):
            return graph_inputs.structured(block, results)
    previous, thread.caller = thread.caller, (traced, repeats)
    try:
        return original(block, *args)
    finally:
        thread.caller = previous


def repeat(block: Any, args: Sequence[Any]) -> Any:
    """Repeats an outermost Block's launch, and skips stock's checks too. None if it cannot."""
    traced = traces.get(block)
    if traced is None or traced.flags_version != block_flags.version:
        return None
    if not graph_inputs.is_current(block, traced.stock):
        return None
    if not (data := traced.inputs.flat_data(block, args)):
        return None
    scope.flush_trace()
    device, *others = set(map(device_key, args))
    if others or not (repeats := traced.repeats(block, device)):
        return None
    if traced.statistics and autograd.is_training():
        traced.statistics.before_pass()
    results = repeats.run(traced.model, data)
    return results and graph_inputs.structured(block, results)


def _traced(block: HybridBlock, args: Sequence[Any]) -> Traced:
    traced = traces.get(block)
    kept = traced.kept if traced else frozenset()
    if traced is None or traced.flags_version != block_flags.version:
        now = frozenset(id(child) for child in blocks.descendants(block) if blocks.is_kept(child))
        if now != kept:
            blocks.forget_graph(block)
        kept = now
    stock = graph_inputs.build(block, args)
    if traced is None or traced.stock is not stock:
        traced = traces[block] = Traced(block, kept, stock)
    traced.flags_version = block_flags.version
    return traced


def _template_to_defer(traced: Traced) -> Template | None:
    """The graph as a step of a trace, if the Block is being called by an eager parent."""
    is_nested = len(scope.thread.blocks) > 1 and not scope.thread.observer
    return traced.template if is_nested and scope.is_enabled() else None


def call_graph(
    original: Callable[..., Any], cached_op: nd.CachedOp, *arrays: nd.NDArray, **options: Any
) -> Any:
    """Around `CachedOp.__call__`."""
    traced, repeats = thread.caller
    if traced is None or traced.stock is not cached_op:
        scope.flush_trace()
        return loss_heads.run_unscaled(functools.partial(original, cached_op, **options), arrays)
    is_mixed = scope.casting_policy() or traced.model.conversion or scope.thread.observer
    if traced.is_quantized or not (is_mixed or any(dtype_of(x) in HALVES for x in arrays)):
        return original(cached_op, *arrays)
    if hook := blocks.op_hook(traced.block()):
        return _run_hooked(traced, arrays, hook)
    template = _template_to_defer(traced)
    if template and (results := trace.defer(template, arrays)):
        return results
    scope.flush_trace()
    return launch(traced.model, [lazy.materialize(x) for x in arrays], repeats=repeats)


def _run_hooked(traced: Traced, arrays: Sequence[nd.NDArray], hook: tuple[Any, bool]) -> Any:
    warn_once(
        "a Block with register_op_hook runs stock's layers in float32, so that the hook sees each "
        "of them. Remove the hook for mixed precision."
    )
    scope.flush_trace()
    cached_ops.set_hook(traced.plain, *hook)
    wide = [widened(x) for x in arrays]
    return loss_heads.run_unscaled(lambda *xs: cached_ops.run(traced.plain, xs, None), wide)
