"""Folds a BatchNorm with fixed statistics into the convolution before it, in stock operators."""

from typing import Any

from ...._dtypes import FLOAT32
from ...._ir.annotations import FOLDING
from ...._ir.graph import (
    Graph,
    Node,
    Replacement,
    Type,
    Value,
    before_cast,
    cast,
    derive,
    is_channels_last,
)
from ...._ir.patterns import Stock, fusion
from ...._ir.shapes import unknown


def _derive(op: str, inputs: list[Value], **attrs: Any) -> Value:
    attrs[FOLDING] = 1
    return derive(op, inputs, **attrs)


def has_fixed_statistics(norm: Node, training: bool) -> bool:
    """Whether a BatchNorm normalizes with its running statistics, and not with the batch's."""
    return not training or bool(norm.attr("use_global_stats"))


def fold_batch_norms(graph: Graph, training: bool) -> Graph:
    def is_fixed(norm: Node) -> bool:
        return len(norm.types) == 1 and has_fixed_statistics(norm, training)

    convolution = Stock("Convolution Deconvolution", when=lambda node: Value(node).is_half)
    graph = fusion(convolution, Stock("BatchNorm", when=is_fixed))(_fold)(graph)
    return graph if training else graph.map(_with_inference_gradient)


def _fold(convolution: Node, norm: Node) -> Replacement:
    """Computes the new weight and bias in float32, and rounds each once. Gradients flow through."""
    x, weight, *bias = convolution.inputs
    rank, is_last = len(convolution.ints("kernel")) + 2, is_channels_last(convolution)
    is_transposed = convolution.op == "Deconvolution"  # its weight has the input channels first
    if norm.attr("axis", 1) % rank != (rank - 1 if is_last else 1):
        return None
    if is_transposed and (is_last or convolution.attr("num_group", 1) > 1):
        return None
    gamma, beta, *statistics = norm.inputs[1:]
    mean, variance = (_derive("BlockGrad", [v]) if v.node.wants_gradient else v for v in statistics)
    if norm.attr("fix_gamma", True):
        gamma = _derive("ones_like", [gamma])
    # Each line reads its new input last. In any other order, MXNet's pointwise fusion would reorder
    # the graph's inputs, and MXNet would then turn fusion off for the whole graph.
    variance = _derive("_plus_scalar", [variance], scalar=norm.attr("eps", 1e-3))
    scale = _derive("elemwise_mul", [_derive("rsqrt", [variance]), gamma])
    offset = _derive("negative", [mean])
    if bias:
        offset = _derive("elemwise_add", [offset, _in_float32(bias[0])])
    offset = _derive("elemwise_mul", [scale, offset])
    shift = _derive("elemwise_add", [offset, beta], name=f"{norm.name}_folded_bias")
    shape = tuple(-1 if axis == is_transposed else 1 for axis in range(rank))
    column = _derive("Reshape", [scale], shape=shape).node
    column = column.replace(types=[Type(FLOAT32, unknown(rank))])
    factors = [_in_float32(weight), Value(column)]
    scaled = _derive("broadcast_mul", factors, name=f"{norm.name}_folded_weight")
    inputs = [x, *(cast(value, x.dtype, convolution.name) for value in (scaled, shift))]
    attrs = convolution.attrs | {"no_bias": "False"}
    return convolution.replace(inputs=inputs, attrs=attrs, note=norm.name)


def _in_float32(value: Value) -> Value:
    return cast(before_cast(value), FLOAT32, "a folded BatchNorm")


def _with_inference_gradient(node: Node) -> Replacement:
    """cuDNN's backward pass always uses the batch's statistics, so inference needs MXNet's own."""
    if node.op == "BatchNorm" and node.wants_gradient:
        return node.replace(attrs=node.attrs | {"use_global_stats": "True"})
    return None
