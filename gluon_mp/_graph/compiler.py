"""Runs the passes in order: precision, patterns, layout, kernels, lowering."""

from dataclasses import dataclass
from functools import partial

from .._policy.rules import Setting
from .graph import Graph
from .layout import channels_last
from .lowerings import Lowering, warn_of_fallback
from .precision import assign_precision, scale_loss_heads
from .prelu import expand_prelu
from .stock import separate_gradients
from .verifier import Pass, is_runnable, run_passes

__all__ = ["Lowering", "Target", "lower", "plan", "warn_of_fallback"]


@dataclass(frozen=True)
class Target:
    """What a graph is compiled for, besides its inputs."""

    setting: Setting
    lowering: Lowering
    training: bool
    widen_outputs: bool


def plan(graph: Graph, target: Target, probe: Pass | None = None) -> Graph:
    """The graph with its dtypes, layout and kernels chosen, a node for each layer."""
    lowering, policy, training = target.lowering, target.setting.policy, target.training
    passes: list[Pass] = [
        partial(assign_precision, setting=target.setting, widen_outputs=target.widen_outputs),
        scale_loss_heads,
        *([probe] if probe else []),
        expand_prelu,
        *lowering.patterns(training),
        partial(
            channels_last,
            wants=partial(lowering.wants_channels_last, policy=policy),
            supports=partial(lowering.supports, training=training),
            carries=not policy or policy.channels_last,
        ),
        *lowering.kernels(training),
    ]
    unsupported = partial(lowering.unsupported, training=training)
    return run_passes(graph, passes, unsupported, *lowering.rules)


def lower(planned: Graph, lowering: Lowering) -> Graph:
    """A planned graph as operators that MXNet can run."""
    return run_passes(planned, [*lowering.operators(), separate_gradients], is_runnable)
