"""Turns an MXNet symbol into a typed graph, and a graph back into a symbol."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from ..._dtypes import CODES, FLOAT32, HALVES, NAMES
from ..._ir.graph import VARIABLE, Graph, Node, Source, Type, Value, inferred_shapes
from ..._ir.shapes import unknown
from ..._mxnet.registry import symbol_json
from ..._ops.dtype_rules import in_fp32
from .rnn_state_shapes import size_first_states

#: A result's dtype and its shape in this call, as MXNet infers them. An unknown shape is None.
_Inferred = tuple[str, tuple[int, ...] | None]


def read(symbol: mx.sym.Symbol, sources: Mapping[str, Source]) -> tuple[Graph, bool]:
    """The graph of `symbol`, and whether it is specialised for the shapes in `sources`.

    Each input has its own dtype. All other floating values are float32 until the precision pass.
    """
    return read_document(json.loads(symbol.tojson(remove_amp_cast=False)), sources)


def load(entries: list[dict[str, Any]], heads: list[list[int]]) -> mx.sym.Symbol:
    """Makes a symbol from nodes and outputs in the format of MXNet's JSON."""
    return mx.sym.load_json(symbol_json(_document(entries, heads)))


def _document(entries: list[dict[str, Any]], heads: list[list[int]]) -> dict[str, Any]:
    return {
        "nodes": entries,
        "arg_nodes": [i for i, entry in enumerate(entries) if entry["op"] == VARIABLE],
        "heads": heads,
        # These hold MXNet's version. Without it, MXNet would "upgrade" the graph as an old one.
        "attrs": json.loads(mx.sym.var("any").tojson(remove_amp_cast=False))["attrs"],
    }


def entries_in(documents: Any) -> Iterator[dict[str, Any]]:
    """Yields the nodes of some graphs in MXNet's JSON, and those of their subgraphs."""
    for entry in (entry for document in documents or () for entry in document["nodes"]):
        yield entry
        yield from entries_in(entry.get("subgraphs"))


def with_explicit_flattening(document: dict[str, Any]) -> dict[str, Any]:
    """Rewrites `np.concatenate(axis=None)`, which is also `np.append`, as reshapes and a plain one.

    Stock's shape inference for it overwrites the shapes of its inputs with flat ones, so the
    operators that produce those inputs would be given arrays of the wrong rank.
    """
    if not any(entry["op"] == "_npi_concatenate" for entry in document["nodes"]):
        return document
    entries, moved = list[dict[str, Any]](), list[int]()
    for entry in document["nodes"]:
        entry = entry | {"inputs": [[moved[i], slot, 0] for i, slot, *_ in entry["inputs"]]}
        if entry["op"] == "_npi_concatenate" and entry["attrs"].get("axis") == "None":
            flat = {"op": "_np_reshape", "name": entry["name"], "attrs": {"newshape": "(-1,)"}}
            first = len(entries)
            entries += [flat | {"inputs": [value]} for value in entry["inputs"]]
            entry["inputs"] = [[i, 0, 0] for i in range(first, len(entries))]
            entry["attrs"] = entry["attrs"] | {"axis": "0"}
        moved.append(len(entries))
        entries.append(entry)
    return _document(entries, [[moved[i], slot, 0] for i, slot, *_ in document["heads"]])


def read_document(document: dict[str, Any], sources: Mapping[str, Source]) -> tuple[Graph, bool]:
    """As `read`, for a symbol's parsed JSON."""
    document = with_explicit_flattening(document)
    entries = document["nodes"]
    # Control flow gets float32 inputs, so its bodies must not declare 16-bit parameters.
    for inner in entries_in(body for entry in entries for body in entry.get("subgraphs", ())):
        if NAMES.get(int(inner.get("attrs", {}).get("__dtype__", 0))) in HALVES:
            del inner["attrs"]["__dtype__"]
    found, nodes = _infer(document, sources), list[Node]()
    unsized: dict[Node, tuple[int, ...]] = {}
    for index, entry in enumerate(entries):
        inputs = [Value(nodes[i], slot) for i, slot, *_ in entry["inputs"]]
        source = sources[entry["name"]] if entry["op"] == VARIABLE else None
        attrs, subgraphs = dict(entry.get("attrs", {})), entry.get("subgraphs")
        node = Node(entry["op"], entry["name"], inputs, [], attrs, source, subgraphs)
        _set_types(node, found[index])
        if subgraphs and all(value.rank is not None for value in inputs):
            node.input_shapes = [found[i][slot][1] for i, slot, *_ in entry["inputs"]]
        if not (inputs or source) and node.shapes[0] and not is_known(node.ints("shape", 1, 1)):
            unsized[node] = node.shapes[0]
        nodes.append(node)
    graph = Graph([Value(nodes[i], slot) for i, slot, *_ in document["heads"]])
    return size_first_states(graph, unsized) if unsized else (graph, False)


def _set_types(node: Node, results: Sequence[_Inferred]) -> None:
    """MXNet's inference gives each result's dtype and rank, and the shape rule its dimensions."""
    if source := node.source:
        rank = None if source.shape is None else len(source.shape)
        node.shapes, node.types = [source.shape], [Type(source.dtype, unknown(rank))]
        return
    is_dynamic = node.definition.has_dynamic_shape or any(v.rank is None for v in node.inputs)
    node.shapes = [None if is_dynamic else shape for _, shape in results]
    rules = dict(enumerate(() if node.shapes[0] is None else inferred_shapes(node)))
    ranks = [None if shape is None else len(shape) for shape in node.shapes]
    shapes = [
        rules[i] if i in rules and len(rules[i]) == n else unknown(n) for i, n in enumerate(ranks)
    ]
    node.types = [Type(dtype, shape) for (dtype, _), shape in zip(results, shapes, strict=True)]


def is_known(shape: tuple[int, ...] | None) -> bool:
    """MXNet writes an unknown size as -1 in NumPy mode, and as 0 otherwise."""
    if mx.util.is_np_shape():
        return shape is not None and -1 not in shape
    return bool(shape) and min(shape or ()) > 0


def _infer(document: dict[str, Any], sources: Mapping[str, Source]) -> list[list[_Inferred]]:
    """Runs MXNet's inference in float32. Lists each node's results, up to the last that is used."""
    entries = []
    for entry in document["nodes"]:
        attrs = in_fp32(entry.get("attrs", {}))
        if entry["op"] == VARIABLE:
            source = sources[entry["name"]]
            attrs["__dtype__"] = str(CODES[FLOAT32 if source.dtype in HALVES else source.dtype])
            if source.shape is not None:
                attrs["__shape__"] = str(source.shape)
        entries.append({**entry, "attrs": attrs})
    used = [*document["heads"], *(value for entry in entries for value in entry["inputs"])]
    keys = {(index, slot) for index, last, *_ in used for slot in range(last + 1)}
    heads = [[*key, 0] for key in sorted(keys | {(index, 0) for index in range(len(entries))})]
    # A graph for export has no shapes, and some operators' inference raises an error on that.
    has_shapes = not sources or any(source.shape is not None for source in sources.values())
    outputs = _outputs_of(symbol_json(_document(entries, heads)), has_shapes, mx.util.is_np_shape())
    found: list[list[_Inferred]] = [[] for _ in entries]
    for (index, *_), output in zip(heads, outputs, strict=True):
        found[index].append(output)
    return found


@functools.lru_cache(1)  # the guard reads the same graph just before it is compiled
def _outputs_of(text: str, has_shapes: bool, is_np_shape: bool) -> list[_Inferred]:
    symbol = mx.sym.load_json(text)
    dtypes = symbol.infer_type_partial()[1]
    shapes = symbol.infer_shape_partial()[1] if has_shapes else [None] * len(dtypes)
    names = {dtype: np.dtype(dtype or FLOAT32).name for dtype in set(dtypes)}
    return [
        (names[dtype], shape if is_known(shape) else None)
        for dtype, shape in zip(dtypes, shapes, strict=True)
    ]


def write_document(graph: Graph) -> dict[str, Any]:
    """A lowered graph as parsed JSON, which is how a control-flow operator stores a body."""
    return json.loads(write(graph).tojson(remove_amp_cast=False))


def write(graph: Graph) -> mx.sym.Symbol:
    """The symbol of a lowered graph."""
    index = {node: i for i, node in enumerate(graph.nodes)}

    def references(values: Any) -> list[list[int]]:
        return [[index[value.node], value.slot, 0] for value in values]

    entries = []
    for node in graph.nodes:
        attrs = dict(node.attrs)
        if node.source and node.source.is_dtype_known:
            attrs["__dtype__"] = str(CODES[node.dtype])
        entry: dict[str, Any] = {"op": node.op, "name": node.name, "attrs": attrs}
        if node.subgraphs:
            entry["subgraphs"] = node.subgraphs
        entries.append({**entry, "inputs": references(node.inputs)})
    return load(entries, references(graph.outputs))
