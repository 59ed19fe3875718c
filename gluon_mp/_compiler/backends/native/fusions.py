"""The native back end's fusions. The two lists at the end give the order in which they run.

_ir/patterns.py explains how a pattern is written.
"""

from collections.abc import Sequence

from ...._dtypes import FLOAT32, HALVES
from ...._ir.graph import CAST, Graph, Node, Replacement, Value
from ...._ir.layers import layer, own_dtype
from ...._ir.patterns import Native, Stock, fusion
from ...._native.signatures import Port, signatures
from .attention import fuse_attention
from .formulas import fuse_constant_mask, fuse_gelu


def _absorb(producer: Node, consumer: Node, extra: Sequence[Value] = (), **attrs: str) -> Node:
    """`producer` with more inputs and attributes, with which it also does `consumer`'s work."""
    note = " ".join(filter(None, [producer.note, consumer.name, consumer.note]))
    inputs, attrs = [*producer.inputs, *extra], producer.attrs | attrs
    return producer.replace(inputs=inputs, types=consumer.types, attrs=attrs, note=note)


def _is_clamped(node: Node) -> bool:
    """Whether a ReLU or a clip has already been fused into the node."""
    return "relu" in node.attrs or "low" in node.attrs


@fusion(
    Stock("log_softmax", when=lambda node: node.attr("temperature", 1) == 1),
    Stock("pick", when=lambda node: node.attr("mode", "clip") == "clip"),
)
def fuse_cross_entropy(softmax: Node, pick: Node) -> Replacement:
    """Stock's two operators can take a third of a segmentation model's training step."""
    (logits,), labels = softmax.inputs, pick.inputs[1]
    if softmax.input_rank < 2 or not labels.rank or {logits.dtype, softmax.dtype} != {FLOAT32}:
        return None
    if softmax.axis(-1) != pick.axis(-1):
        return None
    fused, keepdims = pick.replace(note=softmax.name), bool(pick.attr("keepdims"))
    return layer(fused, "cross_entropy", [logits, labels], axis=pick.axis(-1), keepdims=keepdims)


@fusion(Native("transpose", shared=True), Native("transpose"))
def cancel_transposes(first: Node, second: Node) -> Replacement:
    x, axes = first.inputs[0], [first.ints("axes")[axis] for axis in second.ints("axes")]
    if axes != sorted(axes) or not x.dtype == first.dtype == second.dtype:
        return None
    if x.is_channels_last == second.types[0].is_channels_last:
        return x
    # One transpose is the model's own, and one the layout pass's. A view changes the layout flag.
    return layer(second, "reshape", [x], shape=(0,) * len(axes))


def absorb_input_casts(graph: Graph) -> Graph:
    """Removes each cast before a layer that converts that input itself, with the same result."""

    def is_absorbed(node: Node, position: int, value: Value) -> bool:
        signature = signatures()[node.op]
        if signature.port(position) not in (Port.ANY, Port.INDEX):
            return signature.port(position) is Port.ROUNDED and value.dtype == own_dtype(node)
        # A layer that only copies values can round them as it writes, if no one else needs them.
        rounds = "exact" in signature.traits and value.dtype == node.dtype
        return value.dtype == FLOAT32 or (rounds and graph.uses[node.inputs[position]] == 1)

    def rewriter(node: Node, inputs: list[Value]) -> Replacement:
        casts = [i for i, value in enumerate(inputs) if node.is_native and value.node.op == CAST]
        for i in casts:
            inputs[i] = inputs[i].node.inputs[0] if is_absorbed(node, i, inputs[i]) else inputs[i]
        return node.replace(inputs=inputs) if casts else None

    return graph.rewrite(rewriter)


@fusion(Native(when=lambda node: signatures()[node.op].results[0] is Port.ANY), Native(CAST))
def absorb_output_cast(producer: Node, cast: Node) -> Replacement:
    """The producer writes the cast's dtype itself, unless that would skip a rounding."""
    copies = "exact" in signatures()[producer.op].traits
    is_exact = copies and all(value.dtype == producer.dtype for value in producer.inputs)
    return producer.replace(types=cast.types) if is_exact or producer.dtype not in HALVES else None


def _is_plain_sum(node: Node) -> bool:
    return not any(node.attr(key) for key in ("multiply", "subtract", "broadcast"))


@fusion(Native("batch_norm dropout"), Native("binary", when=_is_plain_sum))
def fuse_residual(first: Node, add: Node) -> Replacement:
    """Both layers take the residual as an optional last input."""
    is_free = len(first.inputs) < len(signatures()[first.op].inputs) and not _is_clamped(first)
    fits = first.op == "dropout" or all(value.dtype == add.dtype for value in add.inputs)
    return _absorb(first, add, add.inputs[1:]) if is_free and fits else None


@fusion(Native("batch_norm convolution dense"), Native("relu clip"))
def fuse_clamp(first: Node, clamp: Node) -> Replacement:
    # A product saves only its clamped result. That does not show which values were exactly at a
    # bound, where `clip` passes the gradient.
    loses_gradient = first.op != "batch_norm" and clamp.op == "clip" and clamp.wants_gradient
    if loses_gradient or _is_clamped(first) or first.dtype != clamp.dtype:
        return None
    return _absorb(first, clamp, (), **clamp.attrs)


@fusion(Native("convolution"), Native("batch_norm", when=lambda norm: not norm.wants_gradient))
def fold_batch_norm(convolution: Node, norm: Node) -> Replacement:
    """In inference, a BatchNorm scales the convolution's weight and shifts its bias."""
    is_plain = not any(convolution.attr(key) for key in ("transposed", "norm"))
    is_fixed = not any(norm.attr(key) for key in ("batch_statistics", "channels_first"))
    if not (is_plain and is_fixed) or _is_clamped(convolution):
        return None
    attrs = {k: v for k, v in norm.attrs.items() if k not in ("momentum", "batch_statistics")}
    residual = str(len(norm.inputs[5:]))
    return _absorb(convolution, norm, norm.inputs[1:], norm="1", residual=residual, **attrs)


#: These run before the layout pass, on stock operators that have their dtypes.
OF_STOCK_OPERATORS = fuse_cross_entropy, fuse_constant_mask, fuse_gelu
#: These run once operators have become native layers. The order matters, because each sees what
#: the earlier ones have left: a pattern with a ReLU after a dense layer must precede `fuse_clamp`.
OF_NATIVE_LAYERS = (
    cancel_transposes,
    absorb_input_casts,
    absorb_output_cast,
    fuse_attention,
    cancel_transposes,
    fuse_residual,
    fuse_clamp,
    fold_batch_norm,
)
