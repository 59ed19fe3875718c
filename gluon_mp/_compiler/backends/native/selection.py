"""Replaces stock operators by native layers, using the `native` rule of each one's definition."""

from collections.abc import Iterator, Sequence

from ...._dtypes import FLOATS, HALVES
from ...._ir.annotations import HIDDEN, STOCK
from ...._ir.graph import CAST, VARIABLE, Graph, Node, Replacement, Value, results_of
from ...._ir.layers import layer
from ...._native.signatures import Port, signatures
from ...._warnings import warn_once
from ...passes.fallback import fall_back_to_float32
from ...passes.wrong_gradients import is_wrong


def as_layers(node: Node, training: bool) -> Sequence[Value]:
    """A stock node's results as native layers; empty if the core cannot run it."""
    op, fewest_axes = node.definition, 0 if node.op == CAST else 1
    if not op.native or (STOCK in node.attrs and not op.needs_core(node, training)):
        return ()
    shapes = [t.shape for t in [*[value.type for value in node.inputs], *node.types]]
    if any(shape is None or len(shape) < fewest_axes for shape in shapes):
        return ()
    if any(result.dtype not in FLOATS for result in node.types):
        return ()
    rule = op.native
    results = results_of(layer(node, rule) if isinstance(rule, str) else rule(node, training))
    integers = {value for value in node.inputs if value.dtype not in FLOATS}
    return results if not integers or (results and integers <= _indices(results[0].node)) else ()


def _indices(node: Node) -> set[Value]:
    """The inputs of a native node that may have any dtype."""
    inputs = enumerate(node.inputs if node.is_native else ())
    return {value for i, value in inputs if signatures()[node.op].port(i) is Port.INDEX}


def _is_channels_last_kernel(node: Node) -> bool:
    return node.definition.is_spatial and node.inputs[0].is_channels_last


def wants_channels_last(node: Node, training: bool) -> bool:
    op = node.definition
    return op.is_spatial and (node.inputs[0].is_half or op.needs_core(node, training))


def supports(node: Node, training: bool) -> bool:
    """Whether either the core or stock can run a node that has been converted to channels-last."""
    return not _is_channels_last_kernel(node) or bool(as_layers(node, training))


def select_layers(graph: Graph, training: bool) -> Graph:
    """Makes a node native if it uses 16 bits, if stock cannot run it, or if an input is native.

    The last case lets a chain of layers stay in one program. An embedding also starts such a chain,
    and so does a hidden activation from another part of a trace.
    """
    is_mixed = any(node.dtype in HALVES for node in graph.nodes)

    def rewriter(node: Node) -> Replacement:
        if node.is_native or not node.definition.native:
            return None
        is_half = any(value.is_half for value in [*node.inputs, *node.results])
        follows = any(value.node.is_native or HIDDEN in value.node.attrs for value in node.inputs)
        must = node.definition.needs_core(node, training) or _is_channels_last_kernel(node)
        starts_chain = (is_mixed and node.op == "Embedding") or _is_slow_norm(node)
        return as_layers(node, training) if is_half or follows or must or starts_chain else None

    return graph.map(rewriter)


def _is_slow_norm(node: Node) -> bool:
    """Whether stock would copy a float32 BatchNorm's tensors to train it.

    It reorders a graph's input to oneDNN's layout, and `wrong_gradients` adds copies of its own.
    """
    is_trained = node.op == "BatchNorm" and node.wants_gradient and node.input_rank > 2
    return is_trained and (node.inputs[0].node.op == VARIABLE or is_wrong(node))


def fall_back(graph: Graph) -> Graph:
    """Runs the remaining 16-bit stock operators in float32, between native casts."""
    for node in graph.nodes:
        if node.definition.is_product and not node.is_native and node.inputs[0].is_half:
            warn_once(
                f"the native core has no kernel for this form of {node.op}, so it runs in float32 "
                f"between two casts. amp.init(fp32_ops=['{node.op}']) saves the casts; "
                "amp.explain names the layer.",
                f"--fp32-ops {node.op}, and --explain",
            )
    if all(node.is_native or node.op == VARIABLE for node in graph.nodes):
        return graph
    graph = fall_back_to_float32(graph, lambda node: node.is_native)
    return graph.map(lambda n: as_layers(n, False) if n.op == CAST and not n.is_native else None)


def stock_can_run(node: Node) -> Iterator[str]:
    """The verifier's check. Stock's CPU kernels, except casts, are not safe on 16-bit arrays."""
    if node.is_native or node.op in (VARIABLE, CAST):
        return
    if any(value.is_half for value in [*node.inputs, *node.results]):
        yield "is a stock operator on 16 bits"
    if _is_channels_last_kernel(node):
        yield "is left to stock, which cannot run it channels-last"
