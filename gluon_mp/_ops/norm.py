"""Normalisation layers."""

import functools

from .._dtypes import FLOAT32
from .._ir.graph import CHANNELS_LAST, Node, Replacement, is_channels_last
from .._ir.layers import layer
from .._ir.operators import Precision, define
from .layout_rules import Changes
from .shape_rules import as_first_input

norm = functools.partial(define, shape=as_first_input, parameters=("gamma", "beta"))
batch_norm = functools.partial(
    norm,
    precision=Precision.NEUTRAL,
    parameters=("gamma", "beta", "moving_mean", "moving_var"),
    is_batch_norm=True,
)


def _fits_kernel(node: Node, default_axis: int) -> bool:
    """The native kernels normalise along the last axis, and do not return their statistics."""
    return node.axis(default_axis) == node.input_rank - 1 and not node.attr("output_mean_var")


def _batch_norm(node: Node, training: bool) -> Replacement:
    # The core also has a channels-first kernel, but only for float32.
    is_float32 = node.inputs[0].dtype == node.dtype == FLOAT32
    is_first = is_float32 and node.input_rank > 2 and node.axis(1) == 1
    if node.attr("output_mean_var") or not (is_first or _fits_kernel(node, 1)):
        return None
    return layer(
        node,
        "batch_norm",
        eps=node.attr("eps", 1e-3),
        momentum=node.attr("momentum", 0.9),
        fix_gamma=bool(node.attr("fix_gamma", True)),
        batch_statistics=training and not node.attr("use_global_stats"),
        channels_first=is_first or None,
    )


def _batch_norm_layout(node: Node) -> Changes:
    return {"axis": node.input_rank - 1} if node.axis(1) == 1 and len(node.types) == 1 else None


batch_norm("BatchNorm", layout=_batch_norm_layout, native=_batch_norm, gpu=True, is_spatial=True)
batch_norm("_contrib_BatchNormWithReLU _contrib_SyncBatchNorm")


def _layer_norm(node: Node, training: bool) -> Replacement:
    return layer(node, "layer_norm", eps=node.attr("eps", 1e-5)) if _fits_kernel(node, -1) else None


norm("LayerNorm", Precision.NORM, native=_layer_norm)


def _group_norm(node: Node, training: bool) -> Replacement:
    if not is_channels_last(node) or node.attr("output_mean_var"):
        return None
    if node.op == "InstanceNorm":
        return layer(node, "group_norm", eps=node.attr("eps", 1e-3))
    return layer(node, "group_norm", eps=node.attr("eps", 1e-5), groups=node.attr("num_groups", 1))


norm(
    "GroupNorm InstanceNorm",
    Precision.NORM,
    layout=lambda node: {"layout": CHANNELS_LAST[node.input_rank]},
    native=_group_norm,
    is_spatial=True,
)
define("L2Normalization LRN", Precision.NORM)
