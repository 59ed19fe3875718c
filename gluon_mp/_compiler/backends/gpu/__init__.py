"""The back end for GPUs, which runs stock MXNet's float16 kernels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...._ir.graph import Node, Pass
from ...passes.fallback import fall_back_to_float32, lower_casts
from ..target import Backend, Target
from . import cudnn_batch_norm, kernels
from .folding import fold_batch_norms
from .regions import channels_last_where_it_pays
from .scalars import avoid_fused_scalars


def _planning(target: Target, uses_cudnn: bool = False) -> Iterator[Pass]:
    training, policy = target.training, target.setting.policy

    def supports(node: Node) -> bool:
        is_ours = uses_cudnn and cudnn_batch_norm.can_run(node, training)
        return is_ours or kernels.supports_channels_last(node, training)

    if not target.is_exported:  # whoever loads an exported graph may train it
        yield partial(fold_batch_norms, training=training)
    if policy and policy.channels_last:
        yield partial(channels_last_where_it_pays, supports=supports)
        yield kernels.reshape_pointwise_weights
    yield kernels.skip_shape_only_copies
    yield partial(fall_back_to_float32, supports=lambda node: node.definition.gpu)
    yield kernels.skip_rounding_before_fallback
    if uses_cudnn:
        yield from cudnn_batch_norm.passes(training)
    yield kernels.pool_before_relu
    yield lower_casts


def _lowering(target: Target) -> Iterator[Pass]:
    yield cudnn_batch_norm.copy_accumulating_inputs
    if not target.is_exported:
        yield avoid_fused_scalars


GPU = Backend(
    "gpu",
    _planning,
    _lowering,
    checks=lambda target: [partial(kernels.keeps_to_limits, training=target.training)],
    # Each iteration of a loop would cast every weight, and keep that copy for the backward pass.
    compiles_bodies=False,
)
_WITH_CUDNN = replace(GPU, planning=partial(_planning, uses_cudnn=True))


def with_cudnn(target: Target) -> Target:
    """The variant of a GPU target that may use our channels-last BatchNorm, if there is one.

    A graph with that operator may run only after `_native/cudnn/self_check.py` has approved it.
    """
    policy = target.setting.policy
    return replace(target, backend=_WITH_CUDNN) if policy and policy.channels_last else target
