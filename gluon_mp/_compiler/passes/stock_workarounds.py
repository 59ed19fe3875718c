"""Rewrites the operators that stock MXNet's kernels lack or get wrong, in other stock operators."""

from collections.abc import Mapping

from ..._ir.graph import VARIABLE, Graph, Node, Replacement, Value, derive, is_channels_last
from ..._ops import CONVOLUTIONS
from ..._ops.layout_rules import to_first, to_last
from .wrong_gradients import CPU_OPERATORS, NUMPY_OPERATORS, as_convolution, correct_gradients


def expand_prelu(graph: Graph) -> Graph:
    """Rewrites a 16-bit PReLU as `relu(x) + slope * min(x, 0)`.

    In a compiled graph, stock's backward kernel overwrites the incoming gradient before it has
    computed the slope's. The parts also have native layers, and can run channels-last.
    """

    def rewriter(node: Node) -> Replacement:
        if node.attrs.get("act_type") != "prelu" or not Value(node).is_half:
            return None
        x, slope = node.inputs
        if node.input_rank < 2 or slope.rank != 1:
            return None
        shape = (1, -1) + (1,) * (node.input_rank - 2)
        slope = derive("Reshape", [slope], name=f"{node.name}_slope", shape=shape)
        below = derive("broadcast_mul", [derive("clip", [x], a_min=-3.4e38, a_max=0), slope])
        return derive("elemwise_add", [derive("relu", [x]), below], name=node.name)

    return graph.map(rewriter)


def separate_gradients(graph: Graph) -> Graph:
    """Copies each input whose gradient would otherwise be the very array of an output's gradient.

    `CachedOp` loses the storage type of such a gradient, and its backward pass then fails.
    """
    aliased = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op == "elemwise_add" and Value(node) in aliased:
            aliased.update(node.inputs)
    copies = {value: derive("_copy", [value]) for value in aliased if value.node.op == VARIABLE}
    if not copies:
        return graph

    def rewriter(node: Node, inputs: list[Value]) -> Replacement:
        is_aliased = node.op == "elemwise_add" and Value(node) in aliased
        return node.replace(inputs=[copies.get(v, v) for v in inputs]) if is_aliased else None

    return Graph([copies.get(value, value) for value in graph.rewrite(rewriter).outputs])


def correct_numpy_gradients(graph: Graph) -> Graph:
    return correct_gradients(graph, NUMPY_OPERATORS)


def has_cpu_gap(op: str, attrs: Mapping[str, str]) -> bool:
    """Whether this is a convolution that `avoid_cpu_faults` may have to rewrite."""
    return op == "Deconvolution" or (op in CONVOLUTIONS and attrs.get("layout", "").endswith("C"))


def avoid_cpu_faults(graph: Graph) -> Graph:
    """Rewrites the layers that stock's CPU kernels cannot be given."""

    def rewriter(node: Node) -> Replacement:
        if not has_cpu_gap(node.op, node.attrs):
            return None
        rank, is_last, inputs = len(node.ints("kernel")) + 2, is_channels_last(node), [*node.inputs]
        if is_last:  # there is no channels-last kernel
            inputs[:2] = [derive("transpose", [value], axes=to_first(rank)) for value in inputs[:2]]
        attrs = {key: value for key, value in node.attrs.items() if key != "layout"}
        y = Value(node.replace(inputs=inputs, attrs=attrs))
        # `Deconvolution` corrupts memory if the graph computes its weight, for example by a cast,
        # and crashes if that weight's gradient goes to a new array.
        is_unsafe = not inputs[1].node.is_parameter or inputs[1].node.wants_gradient
        if node.op == "Deconvolution" and is_unsafe and not any(node.ints("target_shape")):
            op, inputs, attrs = as_convolution(y.node.inputs, y.node.attrs, derive)
            y = Value(y.node.replace(op=op, inputs=inputs, attrs=attrs))
        return derive("transpose", [y], axes=to_last(rank)) if is_last else y

    return correct_gradients(graph, CPU_OPERATORS).map(rewriter)
