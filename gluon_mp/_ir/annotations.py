"""Attributes that gluon_mp adds to nodes. Stock MXNet ignores attributes with such names."""

from collections import defaultdict

from .graph import VARIABLE, Graph, Node, Value

#: On every node that was traced inside `autocast`: "on" or "off", a colon, and the nesting depth.
SCOPE = "__amp_scope__"
#: On the identity nodes around a function with a decorator such as `amp.half_function`. Its value
#: is "kind:call number:argument position". BACK is the kind on results; the rest are on arguments.
EDGE = "__amp_edge__"
FLOAT, HALF, WIDEST, BACK = "float", "half", "widest", "back"
#: On a slice with which the guard samples a value before that is rounded.
SAMPLE = "__amp_sample__"
#: On a node that must run in float32, for example because `excluded_sym_names` names it.
EXCLUDED = "__amp_excluded__"
#: On a float32 node that must run with stock's own kernel, and never as a native layer.
STOCK = "__amp_stock__"
#: On a convolution that must sum its terms directly, without Winograd or merged groups.
EXACT_SUMS = "__amp_exact_sums__"
#: On a node that was to run in 16 bits, and runs in float32 because it has no 16-bit kernel.
FALLBACK = "__amp_fallback__"
#: The attribute that gradient_routing.py puts on each graph input with grad_req="add".
ADDS = "__amp_adds__"
#: On an input of one part of a trace that is a hidden activation, which another part has computed.
HIDDEN = "__amp_hidden__"
#: On the stock operators that fold a BatchNorm into the weight and bias of a convolution.
FOLDING = "__amp_folding__"


def edge_kind(node: Node) -> str:
    """FLOAT, HALF, WIDEST or BACK for an identity around a decorated function; else empty."""
    return node.attrs.get(EDGE, "").partition(":")[0]


def scopes(graph: Graph) -> dict[Node, bool]:
    """Maps each node that the model's own code put inside `autocast` to whether casting is on.

    A scope that the caller had open during tracing is on the data inputs too, and is ignored here.
    """
    data = [node for node in graph.nodes if node.source and not node.is_parameter]
    outer = {None, *(node.attrs.get(SCOPE) for node in data[:1])}
    inner = (n for n in graph.nodes if n.op != VARIABLE and n.attrs.get(SCOPE) not in outer)
    return {node: node.attrs[SCOPE].startswith("on") for node in inner}


def link_edges(graph: Graph) -> Graph:
    """Adds a decorated call's arguments as inputs of each edge whose dtype depends on theirs."""
    arguments: dict[str, dict[int, Value]] = defaultdict(dict)
    repeated = set()
    for node in graph.nodes:
        kind, call, position = node.attrs.get(EDGE, "::").split(":")
        if kind and kind != BACK:
            if int(position) in arguments[call]:
                repeated.add(call)  # one traced symbol was used twice, so its calls are ambiguous
            arguments[call][int(position)] = node.inputs[0]
    if not arguments:
        return graph
    copies = {node: node.replace() for node in graph.nodes}
    for node, copy in copies.items():
        kind, call, _ = node.attrs.get(EDGE, "::").split(":")
        peers = arguments[call] if kind in (WIDEST, BACK) and call not in repeated else {}
        inputs = [*node.inputs, *(peers[position] for position in sorted(peers))]
        copy.inputs = [Value(copies[value.node], value.slot) for value in inputs]
    return Graph([Value(copies[value.node], value.slot) for value in graph.outputs])
