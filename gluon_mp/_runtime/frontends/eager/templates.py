"""The small graphs that a trace is made of: one operator with its attributes, or one Block."""

import functools
import json
import math
from collections.abc import Container, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from ...._compiler import exported
from ...._compiler.symbol_io import symbols
from ...._dtypes import FLOAT32, HALVES
from ...._ir import annotations
from ...._ir.graph import VARIABLE
from ...._mxnet.arrays import Call
from ...._mxnet.registry import operator_symbol
from ...._ops import BATCH_NORMS, PRODUCTS, has_layer
from ... import scope
from ...launch.launch import Model

Shape = tuple[int, ...]
_MOST_TEMPLATES, _MOST_SHAPES = 8192, 256


class Template:
    """A small stock graph. Its inputs are in the order of `symbol.list_inputs()`."""

    def __init__(self, symbol: mx.sym.Symbol, is_numpy: bool = False) -> None:
        self.symbol, self.is_numpy = symbol, is_numpy
        self.names: list[str] = symbol.list_inputs()
        document = json.loads(symbol.tojson(remove_amp_cast=False))
        self.nodes: list[dict[str, Any]] = document["nodes"]
        self.heads: list[list[int]] = document["heads"]
        operators = [node for node in self.nodes if node["op"] != VARIABLE]
        self.has_product = any(node["op"] in PRODUCTS for node in operators)
        narrows = any(
            node["op"] != "Embedding" and node.get("attrs", {}).get("dtype") in HALVES
            for node in operators
        )
        #: True if the core has a layer for each operator, and none asks for a 16-bit result.
        self.can_defer = (
            bool(operators) and all(has_layer(n["op"]) for n in operators) and not narrows
        )
        #: The positions of the running statistics that training writes to, and does not read.
        self.statistics = {
            self.names.index(self.nodes[index]["name"])
            for node in operators
            if node["op"] in BATCH_NORMS
            and node.get("attrs", {}).get("use_global_stats") not in ("True", "true", "1")
            for index, *_ in node["inputs"][3:]
            if self.nodes[index]["op"] == VARIABLE
        }
        self._plain = exported.plain(symbol)
        self.result_shapes = functools.lru_cache(_MOST_SHAPES)(self._result_shapes)

    def _result_shapes(
        self, shapes: tuple[Shape, ...], dtypes: tuple[str, ...]
    ) -> list[Shape] | None:
        """None if MXNet refuses these inputs, or if a result would be empty or not float32."""
        wide = [FLOAT32 if dtype in HALVES else dtype for dtype in dtypes]
        try:
            found = self._plain.infer_shape_partial(**dict(zip(self.names, shapes, strict=True)))[1]
            types = self._plain.infer_type_partial(**dict(zip(self.names, wide, strict=True)))[1]
        except (mx.MXNetError, TypeError, KeyError):
            return None
        is_whole = found and all(shape and min(shape) > 0 for shape in [*shapes, *found])
        if not is_whole or set(types or [None]) != {np.float32}:
            return None
        # Shape inference lets a Reshape change the number of elements. `NDArray.reshape` does not.
        is_reshape = len(self.nodes) == 2 and self.nodes[-1]["op"] in ("Reshape", "reshape")
        return None if is_reshape and math.prod(found[0]) != math.prod(shapes[0]) else found

    def multiplications(self, shapes: tuple[Shape, ...]) -> float:
        """Estimates a matmul's work. For operands m x k and k x n, m*k*n is sqrt(mk * kn * mn)."""
        if self.nodes[-1]["op"] == "RNN":
            return math.prod(shapes[0][:2]) * math.prod(shapes[1])
        results = self.result_shapes(shapes, (FLOAT32,) * len(shapes))
        if results is None:
            return 0
        second = shapes[1] if len(shapes) > 1 else shapes[0]  # self-attention has one input
        return math.sqrt(math.prod([*shapes[0], *second, *results[0]]))

    @functools.cached_property
    def alone(self) -> Model | None:
        """A model of this graph alone, whose 16-bit results are not widened.

        None for an operator without a gradient, such as an indexed assignment: MXNet compiles none.
        """
        try:
            mx.nd.CachedOp(self._plain)
        except mx.MXNetError:
            return None
        return Model(self.symbol, self.is_numpy, widens_outputs=False)


def template_of(call: Call) -> Template | None:
    """The cached template of an operator call; None if MXNet refuses its attributes."""
    name = scope.layer_name(call.op) if scope.thread.observer else call.op
    return cached_template(name, call.op, len(call.inputs), call.is_numpy, *call.attrs.items())


@functools.lru_cache(_MOST_TEMPLATES)
def cached_template(name: str, op: str, count: int, is_numpy: bool, *attrs: Any) -> Template | None:
    symbol = operator_symbol(op, dict(attrs), count, name)
    return None if symbol is None else Template(symbol, is_numpy)


def template_of_graph(symbol: mx.sym.Symbol) -> Template | None:
    """The template of a hybridized Block; None if it cannot be deferred.

    A Block with several outputs is refused: stock records it as one autograd node, and a trace may
    split it into several, which changes the gradients that a backward pass writes.
    """
    template = Template(exported.plain(symbol), type(symbol) is not mx.sym.Symbol)
    text = symbol.tojson(remove_amp_cast=False)
    is_marked = any(word in text for word in (annotations.SCOPE, annotations.EDGE, "amp_cast"))
    return template if template.can_defer and len(template.heads) == 1 and not is_marked else None


def joined(
    steps: Sequence[tuple[Template, Sequence[Any]]], outputs: Sequence[Any], hidden: Container[int]
) -> mx.sym.Symbol:
    """Joins templates into one symbol. Each source is an input's number or a (step, slot) pair.

    `hidden` has the numbers of the inputs that are hidden activations.
    """
    nodes: list[dict[str, Any]] = []
    places: dict[Any, list[int]] = {}

    def place(source: Any) -> list[int]:
        if source not in places:
            places[source] = [len(nodes), 0, 0]
            attrs = {annotations.HIDDEN: "1"} if source in hidden else {}
            nodes.append({"op": VARIABLE, "name": str(source), "inputs": [], "attrs": attrs})
        return places[source]

    for number, (template, sources) in enumerate(steps):
        bound = dict(zip(template.names, sources, strict=True))
        moved: list[list[int]] = []
        for node in template.nodes:
            if node["op"] == VARIABLE:
                moved.append(place(bound[node["name"]]))
                continue
            inputs = [[moved[i][0], moved[i][1] + slot, 0] for i, slot, *_ in node["inputs"]]
            moved.append([len(nodes), 0, 0])
            nodes.append({**node, "inputs": inputs})
        for slot, (i, own_slot, *_) in enumerate(template.heads):
            places[number, slot] = [moved[i][0], moved[i][1] + own_slot, 0]
    return symbols.load(nodes, [places[output] for output in outputs])
