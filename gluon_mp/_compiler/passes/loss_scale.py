"""Applies the loss scale to the gradients that operators such as `SoftmaxOutput` create."""

from typing import Any

from ..._dtypes import FLOAT32
from ..._ir.annotations import STOCK
from ..._ir.gradients import straight_through
from ..._ir.graph import VARIABLE, Graph, Node, Replacement, Source, Type, Value, cast, derive
from ..._ops import definition
from ..symbol_io.symbols import entries_in
from .wrong_gradients import SKIPPING_OPERATORS, correct_gradients

#: The name of the extra graph input that holds the loss scale.
LOSS_SCALE = "_amp_loss_scale"
# The scale is written only just before the backward pass. Stock's kernels read it again then, and
# a native layer would not, so all the nodes that this pass adds must stay stock's.
_STOCK: dict[str, Any] = {STOCK: "1"}


def scale_loss_heads(graph: Graph) -> Graph:
    """A loss head ignores its incoming gradient, so multiply its outgoing one by the loss scale."""
    source = Source(FLOAT32, (1,))
    scale = Value(Node(VARIABLE, LOSS_SCALE, [], [Type(FLOAT32, (1,))], source=source))

    def scaled(x: Value, op: str = "broadcast_mul") -> Value:
        """`x`, whose gradient `op` multiplies or divides by the scale."""

        def backward(zero: Value) -> Value:
            return cast(derive(op, [zero, scale], **_STOCK), x.dtype, op="Cast", **_STOCK)

        if not x.node.wants_gradient or x.dtype not in (FLOAT32, "float64"):
            return x
        return straight_through(x, cast(x, FLOAT32, op="Cast", **_STOCK), backward, **_STOCK)

    def rewriter(node: Node) -> Replacement:
        if node.definition.is_loss_head:
            inputs = [scaled(node.inputs[0]), *node.inputs[1:]]
            return None if inputs == list(node.inputs) else node.replace(inputs=inputs)
        if not node.definition.adds_gradient and not (node.subgraphs and _has_own_gradient(node)):
            return None
        # It adds a gradient of its own to the incoming one: unscale that first, and scale the sum.
        results = node.replace(inputs=list(map(scaled, node.inputs))).results
        return [scaled(y, "broadcast_div") for y in results]

    return graph.map(rewriter)


def zero_skipped_gradients(graph: Graph) -> Graph:
    """Zeroes the gradients that stock leaves uninitialised, which could look like overflows."""
    return correct_gradients(graph, SKIPPING_OPERATORS, **_STOCK)


def _has_own_gradient(node: Node) -> bool:
    """Whether a control-flow operator's bodies contain an operator that creates a gradient."""
    inner = (definition(entry["op"]) for entry in entries_in(node.subgraphs))
    return any(op.is_loss_head or op.adds_gradient for op in inner)
