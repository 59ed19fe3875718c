"""The precision pass: gives every value its dtype, and inserts the casts."""

from collections.abc import Callable
from dataclasses import replace

from ..._dtypes import FLOAT32, FLOATS, HALVES
from ..._ir import annotations
from ..._ir.graph import VARIABLE, Casts, Graph, Node, Replacement, Role, Value
from ..._ops import Precision
from ..._ops.dtype_rules import Decision, Setting, decide, in_fp32, why_float32, widest
from .keep_float32 import FOLLOWS, Exceptions, find_exceptions


def assign_precision(graph: Graph, setting: Setting, widen_outputs: bool) -> Graph:
    graph = annotations.link_edges(graph)
    sparse, cast, setting_of = _sparse_nodes(graph), Casts(), _local_settings(graph, setting)
    exceptions = find_exceptions(graph, setting_of, widen_outputs)

    def rewriter(node: Node, inputs: list[Value]) -> Replacement:
        if node.op == VARIABLE:
            return None
        if annotations.EDGE in node.attrs:
            return _decorator_cast(node, inputs, setting, cast)
        if node.definition.precision is Precision.CAST:
            return _explicit_cast(node, inputs[0], cast)
        if node not in sparse and not any(value.node in sparse for value in node.inputs):
            return _with_dtypes(node, inputs, setting_of(node), exceptions, cast)
        # Stock's sparse kernels take only float32, and the native core takes only dense arrays.
        inputs = [cast(v, FLOAT32, node.name) if v.is_half else v for v in inputs]
        types = [t._replace(shape=None) if node in sparse else t for t in node.types]
        attrs = node.attrs | {annotations.STOCK: "1"}
        return node.replace(inputs=inputs, types=types, attrs=attrs, why="it is sparse")

    graph = graph.rewrite(rewriter)
    widened = [cast(v, FLOAT32, "the output") if v.is_half else v for v in graph.outputs]
    return Graph(widened) if widen_outputs and widened != graph.outputs else graph


def _with_dtypes(
    node: Node, inputs: list[Value], setting: Setting, exceptions: Exceptions, cast: Casts
) -> list[Value]:
    """The results of an ordinary operator, with the casts that it needs before and after it."""
    given = node.attrs | {annotations.EXCLUDED: "1"} if node in exceptions.float32 else node.attrs
    dtypes, rank = [value.dtype for value in inputs], inputs[0].rank if inputs else None
    decision, why = decide(node.op, given, dtypes, setting, rank), exceptions.sums.get(node, "")
    if decision.compute == FLOAT32:
        why = exceptions.float32.get(node) or why_float32(node.op, node.attrs, setting) or FOLLOWS
    elif node in exceptions.sums:
        # The bias, and an RNN's states, are added to the float32 result without being rounded.
        rest = [FLOAT32 if dtype in HALVES else dtype for dtype in decision.inputs[2:]]
        decision = Decision((*decision.inputs[:2], *rest), FLOAT32, FLOAT32)
    inputs = [cast(v, dtype, node.name) for v, dtype in zip(inputs, decision.inputs, strict=True)]
    types = [t._replace(dtype=decision.compute) if t.dtype == FLOAT32 else t for t in node.types]
    # Statistics and final states stay float32, but cuDNN gives all of an RNN's arrays one dtype.
    if node.definition.is_batch_norm or (node.op == "RNN" and not setting.on_gpu):
        types[1:] = node.types[1:]
    attrs = in_fp32(node.attrs)
    if not setting.enabled and decision.compute == FLOAT32:
        attrs[annotations.STOCK] = "1"
    if node in exceptions.exact:
        attrs[annotations.EXACT_SUMS] = "1"
    results = node.replace(inputs=inputs, types=types, attrs=attrs, why=why).results
    if decision.result == decision.compute:
        return results
    return [cast(v, decision.result, node.name) if v.dtype in FLOATS else v for v in results]


def rounded_products(graph: Graph, setting: Setting) -> dict[Node, bool]:
    """The products to which `assign_precision` would give 16-bit operands, in a whole model.

    Each maps to whether its result would be rounded too.
    """
    sparse, found = _sparse_nodes(graph), find_exceptions(graph, _local_settings(graph, setting))
    return {
        node: node not in found.sums
        for node in found.rounded
        if all(value.dtype in FLOATS and value.node not in sparse for value in node.inputs[:2])
    }


def _local_settings(graph: Graph, setting: Setting) -> Callable[[Node], Setting]:
    """Gives each node's setting, in which `autocast` or `keep_fp32` may have turned casting off."""
    scopes = annotations.scopes(graph)
    settings = {on: replace(setting, enabled=on) for on in (False, True)}

    def setting_of(node: Node) -> Setting:
        is_kept = any(v.node.source and v.node.source.role is Role.KEPT for v in node.inputs)
        return settings[scopes.get(node, setting.enabled) and not is_kept]

    return setting_of


def _sparse_nodes(graph: Graph) -> set[Node]:
    """The nodes whose result may be a sparse array."""
    sparse: set[Node] = set()
    for node in graph.nodes:
        inputs = [value.node in sparse for value in node.inputs]
        inherits = any(inputs) and not node.definition.is_dense(node, inputs)
        if inherits or node.op == "cast_storage" or (node.source and node.source.is_sparse):
            sparse.add(node)
    return sparse


def _decorator_cast(node: Node, inputs: list[Value], setting: Setting, cast: Casts) -> Value:
    """The cast of an argument or a result of a function decorated by, say, `half_function`."""
    value, kind = inputs[0], annotations.edge_kind(node)
    peers = [peer.dtype for peer in inputs[1:] if peer.dtype in FLOATS]
    if kind == annotations.HALF:
        dtype = setting.policy.dtype if setting.policy else value.dtype
    else:
        dtype = widest(peers[:1] if kind == annotations.BACK else peers)
    return cast(value, dtype, f"a {kind} function") if value.dtype in FLOATS else value


def _explicit_cast(node: Node, value: Value, cast: Casts) -> Value:
    """A cast that the model asks for. Ours replaces stock's, which would truncate to bfloat16."""
    dtype = node.attrs.get("dtype", value.dtype)
    is_known = not value.node.source or value.node.source.is_dtype_known
    if is_known and value.dtype in FLOATS and dtype in FLOATS:
        return cast(value, dtype, node.name)
    if node.op == "amp_cast" and value.dtype not in FLOATS:
        return value
    source = cast(value, FLOAT32, node.name) if value.is_half else value
    result = Value(node.replace(inputs=[source], attrs=in_fp32(node.attrs)))
    return cast(result, dtype, node.name) if dtype in HALVES else result
