"""The one pipeline that every graph goes through: hybridized, eager, in a Module, or exported.

`plan` chooses each node's dtype, layout and kernel. `lower` turns the plan into a graph that MXNet
can run. The target's back end supplies the passes that depend on where the graph will run.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from .._dtypes import BFLOAT16
from .._ir.graph import Graph, Pass
from .._ir.verifier import is_runnable, run_passes
from .backends import Target
from .passes.loops import compile_bodies
from .passes.loss_scale import scale_loss_heads, zero_skipped_gradients
from .passes.precision import assign_precision
from .passes.stock_workarounds import correct_numpy_gradients, expand_prelu, separate_gradients


def plan(graph: Graph, target: Target, probe: Pass | None = None) -> Graph:
    """Chooses dtypes, layouts and kernels. The result still has one node for each layer.

    `probe` is an extra pass that sees the graph once its dtypes are chosen.
    """
    backend, setting = target.backend, target.setting

    def compile_body(body: Graph) -> tuple[Graph, Graph]:
        enabled = replace(setting, enabled=True)
        inner = replace(target, setting=enabled, widen_outputs=True, is_body=True)
        planned = plan(body, inner)
        return planned, lower(planned, inner)

    passes = [
        partial(assign_precision, setting=setting, widen_outputs=target.widen_outputs),
        None if target.is_exported else zero_skipped_gradients,
        scale_loss_heads if _may_be_scaled(target) else None,
        partial(compile_bodies, policy=setting.policy, compile_body=compile_body)
        if backend.compiles_bodies
        else None,
        probe,
        expand_prelu,
        *backend.planning(target),
    ]
    return run_passes(graph, filter(None, passes), *backend.checks(target))


def _may_be_scaled(target: Target) -> bool:
    """Whether a backward pass may have a loss scale. Applying one copies each loss head's input."""
    policy = target.setting.policy
    is_never_automatic = policy and policy.dtype == BFLOAT16 and policy.loss_scale is None
    return not target.is_exported and (target.may_have_trainer or not is_never_automatic)


def lower(planned: Graph, target: Target) -> Graph:
    """Rewrites a planned graph in operators that MXNet can run."""
    for_training = () if target.is_exported else (correct_numpy_gradients, separate_gradients)
    return run_passes(planned, [*target.backend.lowering(target), *for_training], is_runnable)


@contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which wastes time on passes' many objects: none is a cycle."""
    was_enabled = gc.isenabled()
    if was_enabled:  # if it was off, another thread may have turned it on again by now
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
