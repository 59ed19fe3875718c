"""Runs the passes in order: precision, layout, fusion, lowering."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

from .._dtypes import HALVES
from .._policy.rules import Setting
from .._policy.table import KINDS, Kind
from .._warnings import warn_once
from .cpu_gaps import fill_cpu_gaps
from .cross_entropy import fuse_cross_entropy
from .fusion import fuse
from .graph import CAST, Graph, Node, Value
from .layers import as_layers, use_native_layers
from .layout import channels_last
from .precision import assign_precision, scale_loss_heads
from .prelu import expand_prelu
from .programs import group_programs
from .stock import cudnn_runs, lower_for_gpu, lower_portable, spell_casts, widen


class Lowering(Enum):
    NATIVE = "native"
    PORTABLE = "portable"
    GPU = "gpu"


@dataclass(frozen=True)
class Target:
    """What a graph is compiled for, besides its inputs."""

    setting: Setting
    lowering: Lowering
    training: bool
    widen_outputs: bool


def plan(graph: Graph, target: Target, probe: Callable[[Graph], Graph] | None = None) -> Graph:
    """The graph with its dtypes, layout and kernels chosen, a node for each layer."""
    policy = target.setting.policy
    graph = scale_loss_heads(assign_precision(graph, target.setting, target.widen_outputs))
    graph = expand_prelu(probe(graph) if probe else graph)
    if target.lowering is Lowering.PORTABLE:
        return graph
    if target.lowering is Lowering.GPU:
        if policy and policy.channels_last:
            graph = channels_last(graph, on_gpu=True, carries=True, runs=cudnn_runs)
        return lower_for_gpu(graph)
    graph = channels_last(
        fuse_cross_entropy(graph),
        on_gpu=False,
        carries=not policy or policy.channels_last,
        runs=lambda node: as_layers(node, target.training) is not None,
    )
    return plan_native(graph, target.training)


def plan_native(graph: Graph, training: bool) -> Graph:
    graph = use_native_layers(graph, training)
    for node in graph.nodes:
        if not node.is_native and node.types[0].dtype in HALVES:
            warn_of_fallback(node.op)
    graph = widen(graph, lambda node: node.is_native)

    def native_cast(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        return as_layers(node.but(inputs=inputs), training) if node.op == CAST else None

    return fuse(graph.rewrite(native_cast))


def warn_of_fallback(op: str) -> None:
    if KINDS.get(op) is Kind.LOW:
        warn_once(
            f"the native core has no kernel for this form of {op}, so it runs in float32 between "
            f"two casts. amp.init(fp32_ops=['{op}']) saves the casts; amp.explain names the layer."
        )


def lower(planned: Graph, lowering: Lowering) -> Graph:
    """A planned graph as operators that MXNet can run."""
    if lowering is Lowering.PORTABLE:
        return fill_cpu_gaps(lower_portable(planned))
    if lowering is Lowering.NATIVE:
        return fill_cpu_gaps(group_programs(spell_casts(planned)))
    return planned
