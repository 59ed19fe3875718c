"""Compiles a symbol for its inputs and mode, caches the result, and runs it.

Hybridized Blocks, eager operators and executors all run their graphs through `launch`.
"""

import functools
import json
import threading
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from ..._compiler.backends import GPU, NATIVE, PORTABLE, Backend, Target
from ..._compiler.backends.gpu import with_cudnn
from ..._compiler.backends.gpu.hoisting import hoist_weights
from ..._compiler.exported import exclude
from ..._compiler.passes.loss_scale import LOSS_SCALE
from ..._compiler.pipeline import lower, plan, without_collections
from ..._compiler.symbol_io import symbols
from ..._compiler.symbol_io.shape_check import ShapeCheck
from ..._dtypes import HALVES
from ..._ir.graph import CAST, VARIABLE, Graph, Role, Source
from ..._mxnet import cached_ops
from ..._mxnet.arrays import is_gpu
from ..._mxnet.gluon.sync_norms import SYNC_NORM, refuse_deadlock
from ..._native import program
from ..._ops.dtype_rules import Setting
from ..._policy.levels import Policy
from ..._warnings import warn_once
from .. import scope
from . import gradient_routing, loss_heads, single_use
from .cudnn_check import CudnnCheck
from .floor import Floor
from .guard import Guard, with_guard
from .input_specs import InputSpec, spec_of, tracked
from .repeat import Repeats, versions
from .weight_cache import PreparedWeights

#: The size of each model's cache of compiled graphs. Most need two: for training and inference.
_MOST_GRAPHS = 16
#: For the exit summary of `gluon-mp run`: the names of the operators that have run, keyed by the
#: reason that they stayed float32. Those that ran in 16 bits have the key "".
tally: dict[str, set[str]] = defaultdict(set)


@dataclass(frozen=True)
class Conversion:
    """The settings of a model from `amp.convert_*`, which override those of `amp.init`."""

    policy: Policy
    excluded: tuple[str, ...] = ()
    portable: bool | None = None


@dataclass
class Compiled:
    planned: Graph
    #: The lowered graph, which `cached_op` runs.
    symbol: mx.sym.Symbol
    cached_op: nd.CachedOp
    #: For each input of `cached_op`, its position among the model's inputs and then the results of
    #: `prepare_weights`. None stands for the loss scale.
    positions: list[int | None]
    #: The input shapes that the graph is specialised for; None if it serves all shapes.
    shapes: list[tuple[int, ...]] | None
    check_shapes: ShapeCheck
    check_cudnn: CudnnCheck
    prepare_weights: PreparedWeights | None
    #: Whether it is in float32 because 16 bits would be slower.
    is_slower: bool
    #: Threads share the graphs of eager operators, and a `CachedOp` is not thread-safe.
    lock: Any = field(default_factory=threading.RLock)


@dataclass(eq=False)
class Model:
    """A stock symbol, and the cache of graphs that have been compiled from it."""

    symbol: mx.sym.Symbol
    is_numpy: bool = False
    #: The arguments of `hybridize`.
    flags: Mapping[str, Any] = field(default_factory=dict)
    conversion: Conversion | None = None
    #: The positions of inputs to treat as layers' weights although they belong to no Parameter.
    weights: Container[int] = ()
    widens_outputs: bool = True
    #: False for an executor's symbol.
    may_have_trainer: bool = True
    #: Whether it is a trace whose operators need not be traced again if stock is faster.
    is_eager: bool = False
    #: The graph that the last launch ran.
    latest: Compiled | None = None

    def __post_init__(self) -> None:
        #: Maps a key to a list, which is empty until the graph for that key has been compiled.
        self.cache = functools.lru_cache(_MOST_GRAPHS)(lambda *key: [])

    @functools.cached_property
    def judges(self) -> tuple[Floor, Guard]:
        """What decides whether its layers stay in float32: for speed, and for accuracy."""
        nodes = json.loads(self.symbol.tojson(remove_amp_cast=False))["nodes"]
        return Floor(self.symbol, nodes, self.is_eager), Guard(self.symbol, nodes)


def launch(
    model: Model,
    arrays: Sequence[nd.NDArray],
    in_model: bool = True,
    earlier: Mapping[int, nd.NDArray] | None = None,
    repeats: Repeats | None = None,
) -> list[nd.NDArray]:
    """Runs `model` on `arrays`, which are in the order of its symbol's inputs.

    `earlier` is for a trace whose inputs were overwritten before it was flushed. It maps the `id`
    of each such input to a copy of its old values. If the launch can be repeated, it is stored in
    `repeats`.
    """
    as_of = versions()
    device = (tracked(arrays[-1]) or arrays[0]).context
    on_gpu = is_gpu(device)
    recording, observer = autograd.is_recording(), scope.thread.observer
    backend = GPU if on_gpu else NATIVE if program.core() else PORTABLE
    target = _target(
        model.conversion.policy if model.conversion else scope.casting_policy(),
        scope.is_enabled(in_model),
        backend,
        autograd.is_training(),
        model.widens_outputs,
        model.may_have_trainer,
    )
    specs = tuple(
        spec_of(x, recording, Role.WEIGHT if i in model.weights else Role.INPUT)
        for i, x in enumerate(arrays)
    )
    floor, guard = model.judges
    has_floor = not model.conversion and floor.may_apply(specs, target)
    if has_floor and floor.applies(arrays, specs, target.training):
        target = _in_float32(target)
    specs, outputs, guard_passes = with_guard(guard, model, arrays, specs, target, _cached)
    compiled = _cached(model, arrays, specs, with_cudnn(target) if on_gpu else target)
    compiled.check_shapes(arrays)
    if on_gpu and not compiled.check_cudnn.approves(arrays, device):
        compiled = _cached(model, arrays, specs, target)
    model.latest = compiled
    if outputs and not earlier:  # the guard has already run this graph on these values
        return outputs
    if repeats and guard_passes:
        # The floor, and the choice of cuDNN's BatchNorm, depend on the shapes.
        is_general = not (has_floor or on_gpu or compiled.shapes)
        repeats.remember(compiled, arrays, specs, guard_passes, is_general, as_of)
    if observer:
        observer.before(arrays)

    def routed(x: nd.NDArray, spec: InputSpec) -> nd.NDArray:
        if earlier and id(x) in earlier:
            replaced = gradient_routing.with_values(
                x, earlier[id(x)], spec.wants_gradient, bool(tracked(x)), compiled.planned
            )
            return stack.enter_context(replaced)
        if not spec.wants_gradient:
            return x
        return gradient_routing.to_graph(x, getattr(tracked(x), "leaf", None))

    with ExitStack() as stack:
        if earlier or recording:
            arrays = list(map(routed, arrays, specs))
        if compiled.prepare_weights:
            arrays = [*arrays, *compiled.prepare_weights(arrays)]
        scale = loss_heads.scale_on
        inputs = [scale(arrays[0].context) if i is None else arrays[i] for i in compiled.positions]
        run = functools.partial(cached_ops.run, compiled.cached_op, inputs)
        with compiled.lock:
            results = observer.graph(compiled.planned, backend, run) if observer else run(None)
    if recording and loss_heads.auto_scaling:
        single_use.note(compiled.planned, results)
    return results


@functools.lru_cache(64)
def _target(
    policy: Policy | None, enabled: bool, backend: Backend, training: bool, *flags: bool
) -> Target:
    setting = Setting.on(backend is GPU, policy, enabled)
    return Target(setting, backend, training, *flags)


@functools.lru_cache(64)
def _in_float32(target: Target) -> Target:
    return replace(target, setting=replace(target.setting, is_slower=True))


def _cached(
    model: Model, arrays: Sequence[nd.NDArray], specs: tuple[InputSpec, ...], target: Target
) -> Compiled:
    key = specs, target, scope.thread.observer
    entry = model.cache(*key)
    if entry and entry[0].shapes and entry[0].shapes != (shapes := [x.shape for x in arrays]):
        entry = model.cache(*key, *shapes)
    if not entry:
        entry.append(_compile(model, arrays, specs, target))
    return entry[0]


@without_collections()
def _compile(
    model: Model, arrays: Sequence[nd.NDArray], specs: tuple[InputSpec, ...], target: Target
) -> Compiled:
    names = model.symbol.list_inputs()
    sources = {
        name: Source(
            spec.dtype,
            x.shape,
            spec.role,
            spec.wants_gradient,
            spec.is_sparse,
            is_recomputed=spec.is_recomputed,
        )
        for name, x, spec in zip(names, arrays, specs, strict=True)
    }
    graph, holds_sizes = symbols.read(model.symbol, sources)
    if target.setting.policy and target.backend is NATIVE:
        for node in graph.nodes:
            if node.op == SYNC_NORM:
                refuse_deadlock(node.attrs)
    if model.conversion:
        graph = exclude(graph, model.conversion.excluded)
    observer = scope.thread.observer
    planned = plan(graph, target, observer.probe if observer else _add_to_tally)
    adding = {name for name, spec in zip(names, specs, strict=True) if spec.adds}
    lowered = lower(gradient_routing.with_additions(planned, adding), target)
    check_cudnn = CudnnCheck(lowered, names)
    hoists = target.setting.on_gpu and not (target.training or observer)
    lowered, hoisted = hoist_weights(lowered) if hoists else (lowered, {})
    position = {name: i for i, name in enumerate([*names, *hoisted])}
    inputs = [node for node in lowered.nodes if node.op == VARIABLE]
    # With static_alloc, MXNet runs operators in batches, so an observer could not time each one.
    allows_static = not observer and gradient_routing.allows_static_memory(lowered)
    # With static_shape, MXNet binds a parameter's gradient buffer once, and keeps writing to it
    # after the parameter has got a new one. So only parameters without a gradient are bound.
    is_bound = [
        bool(node.source and node.source.is_parameter and not node.wants_gradient)
        for node in inputs
    ]
    flags = model.flags if allows_static else {}
    symbol = symbols.write(lowered)
    return Compiled(
        planned,
        symbol,
        cached_ops.create(symbol, flags, is_bound, model.is_numpy),
        [None if node.name == LOSS_SCALE else position[node.name] for node in inputs],
        [x.shape for x in arrays] if holds_sizes else None,
        ShapeCheck(model.symbol, sources),
        check_cudnn,
        PreparedWeights([*hoisted.values()], names, model.is_numpy) if hoisted else None,
        target.setting.is_slower,
    )


def _add_to_tally(graph: Graph) -> Graph:
    for node in graph.nodes:
        is_half = any(value.dtype in HALVES for value in [*node.inputs[:1], *node.results])
        if node.op not in (VARIABLE, CAST) and (is_half or node.why):
            tally["" if is_half else node.why].add(node.op)
        if node.op.startswith("_sg_mkldnn"):
            warn_once(
                "optimize_for('MKLDNN') has fused this model's layers into float32 operators of "
                "its own, which stay float32. Leave it out: the native core fuses them too."
            )
    return graph
