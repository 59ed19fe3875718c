"""The fusion pass: joins a native layer to its producer where one kernel can do both."""

from collections.abc import Callable, Sequence

from .._dtypes import FLOAT32, HALVES
from .graph import CAST, Graph, Node, Value

#: Given a native node, and for each input its native producer if nothing else reads that result,
#: returns what replaces the node, or None.
Pattern = Callable[[Node, list[Node | None]], Value | None]

_MOVEMENTS = frozenset({CAST, "concat", "nearest", "pad", "slice", "transpose"})
#: Layers that read and write any dtype, and compute in fp32 between.
_ANY_DTYPE = _MOVEMENTS | {
    "adaptive_pool", "affine", "average_pool", "bilinear", "binary", "clip", "cross_entropy",
    "div_sqrt_dim", "dropout", "embedding", "gelu", "layer_norm", "leaky_relu", "reduce", "relu",
    "sigmoid", "softmax", "tanh",
}  # fmt: skip


def fuse(graph: Graph) -> Graph:
    for pattern in (_no_op, _cast_in, _cast_out, _residual, _bounds, _folded_norm, _centred):
        graph = _apply(graph, pattern)
    return graph


def _apply(graph: Graph, pattern: Pattern) -> Graph:
    uses = graph.uses()

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not node.is_native:
            return None
        producers = [
            new.node if new.node.is_native and uses[old] == 1 else None
            for old, new in zip(node.inputs, inputs, strict=True)
        ]
        replacement = pattern(node.but(inputs=inputs), producers)
        return None if replacement is None else [replacement]

    return graph.rewrite(rule)


def _joined(producer: Node, node: Node, extra: Sequence[Value] = (), **attrs: str) -> Value:
    note = " ".join(filter(None, [producer.note, node.name, node.note]))
    inputs = [*producer.inputs, *extra]
    return Value(producer.but(inputs=inputs, attrs={**producer.attrs, **attrs}, note=note))


def _no_op(node: Node, producers: list[Node | None]) -> Value | None:
    """An identity, or a transpose that undoes another."""
    value = node.inputs[0]
    if node.op == "identity":
        return value
    if node.op == value.node.op == "transpose" and value.node.is_native:
        before = value.node.ints("axes", 0, 0)
        if all(before[axis] == i for i, axis in enumerate(node.ints("axes", 0, 0))):
            return value.node.inputs[0]
    return None


def _cast_in(node: Node, producers: list[Node | None]) -> Value | None:
    """A cast of an input that the layer does as it reads."""
    inputs = list(node.inputs)
    for i, value in enumerate(inputs):
        if value.node.op != CAST or not value.node.is_native:
            continue
        widens = value.dtype == FLOAT32
        if node.op in ("convolution", "dense"):
            absorbs = i > 0
        elif node.op == "batch_norm":
            absorbs = i > 0 and widens
        else:
            absorbs = node.op in _ANY_DTYPE and (
                widens or (node.op == "transpose" and bool(producers[i]))
            )
        if absorbs:
            inputs[i] = value.node.inputs[0]
    return Value(node.but(inputs=inputs))


def _cast_out(node: Node, producers: list[Node | None]) -> Value | None:
    """A cast of a result that the layer does as it writes, with the same one rounding."""
    producer = producers[0]
    if node.op != CAST or not producer or producer.op not in _ANY_DTYPE:
        return None
    exact = producer.op in _MOVEMENTS and all(
        value.dtype == producer.types[0].dtype for value in producer.inputs
    )
    if producer.types[0].dtype in HALVES and not exact:
        return None
    return Value(producer.but(types=node.types))


def _is_plain_norm(node: Node | None) -> bool:
    return node is not None and node.op == "batch_norm" and not _is_bounded(node)


def _is_bounded(node: Node) -> bool:
    return "relu" in node.attrs or "low" in node.attrs


def _residual(node: Node, producers: list[Node | None]) -> Value | None:
    """BatchNorm, then the addition of a residual."""
    if node.op != "binary" or any(node.attr(key) for key in ("multiply", "subtract", "broadcast")):
        return None
    if any(value.dtype != node.types[0].dtype for value in node.inputs):
        return None
    for side, norm in enumerate(producers):
        if norm and _is_plain_norm(norm) and len(norm.inputs) == 5:
            return _joined(norm, node, [node.inputs[1 - side]])
    return None


def _bounds(node: Node, producers: list[Node | None]) -> Value | None:
    """BatchNorm, a convolution or a dense layer, then ReLU or ReLU6."""
    producer = producers[0]
    if node.op not in ("relu", "clip") or not producer or producer.types != node.types:
        return None
    # A product keeps only its bounded result, which does not tell where a clip passed a gradient.
    is_product = producer.op in ("convolution", "dense") and not _is_bounded(producer)
    if _is_plain_norm(producer) or (is_product and (node.op == "relu" or not node.wants_gradient)):
        return _joined(producer, node, (), **node.attrs)
    return None


def _folded_norm(node: Node, producers: list[Node | None]) -> Value | None:
    """A convolution, then BatchNorm on running statistics, where no gradient is needed."""
    producer = producers[0]
    if node.op != "batch_norm" or node.wants_gradient or node.attr("batch_statistics"):
        return None
    if not producer or producer.op != "convolution" or producer.attr("transposed"):
        return None
    if _is_bounded(producer) or "eps" in producer.attrs:
        return None
    return _joined(producer, node, node.inputs[1:], **node.attrs)


def _centred(node: Node, producers: list[Node | None]) -> Value | None:
    """A convolution's bias, which BatchNorm takes away with the mean: its gradient is zero."""
    producer = producers[0]
    if node.op != "batch_norm" or not node.attr("batch_statistics"):
        return None
    if not producer or producer.op != "convolution" or _is_bounded(producer):
        return None
    marked = producer.but(attrs={**producer.attrs, "bias_cancels": "1"})
    return Value(node.but(inputs=[Value(marked), *node.inputs[1:]]))
