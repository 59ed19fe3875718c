"""Finds the executors that are too small to gain from 16 bits, so that stock runs them.

Stock's executor runs a whole pass with one C call. Ours adds a launch, autograd, and copies of the
outputs, which take as long as some tens of millions of multiplications.
"""

import functools
import json
import math
import operator
from collections.abc import Mapping

import mxnet as mx

from ..._compiler.passes.wrong_gradients import is_wrong
from ..._compiler.symbol_io import symbols
from ..._dtypes import HALVES
from ..._ir.graph import Graph, Node, Source, Value
from ..._mxnet.arrays import dtype_of
from ..._mxnet.binding import Bound
from ..._ops import CONVOLUTIONS

#: Stock runs a graph whose matmuls have fewer multiplications than this in all.
SMALLEST_GRAPH = 1 << 25
#: With one of these we gain at any size, since stock compiles a kernel for each shape.
_ALWAYS_OURS = CONVOLUTIONS | {"RNN"}


class ExecutorFloor:
    """Judges the bindings of one symbol."""

    def __init__(self, symbol: mx.sym.Symbol) -> None:
        self._symbol = symbol
        nodes = json.loads(symbol.tojson(remove_amp_cast=False))["nodes"]
        self._is_always_ours = any(
            node["op"] in _ALWAYS_OURS
            or "subgraphs" in node
            or node.get("attrs", {}).get("dtype") in HALVES
            for node in nodes
        )
        #: The sizes of the inputs of a binding that was not small. No larger one need be judged.
        self._large: list[int] = []
        self._judge = functools.lru_cache(64)(self._is_small)

    def is_small(self, bound: Mapping[str, Bound]) -> bool:
        if self._is_always_ours:
            return False
        sizes = [math.prod(each.array.shape) for each in bound.values()]
        if self._large and all(map(operator.ge, sizes, self._large)):
            return False
        inputs = tuple(
            (name, dtype_of(x), x.shape, request != "null", x.stype != "default")
            for name, (x, _, request) in bound.items()
        )
        if not (is_small := self._judge(inputs)):
            self._large = sizes
        return is_small

    def _is_small(self, inputs: tuple[tuple[str, str, tuple[int, ...], bool, bool], ...]) -> bool:
        sources = {
            name: Source(dtype, shape, wants_gradient=is_trained, is_sparse=is_sparse)
            for name, dtype, shape, is_trained, is_sparse in inputs
        }
        if any(source.dtype in HALVES for source in sources.values()):
            return False
        graph = symbols.read(self._symbol, sources)[0]
        is_right = not any(_needs_us(node, graph) for node in graph.nodes)
        return is_right and is_too_little(sum(map(_multiplications, graph.nodes)))


def is_too_little(multiplications: float) -> bool:
    return multiplications < SMALLEST_GRAPH


def _needs_us(node: Node, graph: Graph) -> bool:
    """Whether stock's kernel would give this node a wrong result or gradient."""
    if node.definition.is_loss_head:
        # Stock leaves a label's gradient unwritten. That is harmless if nothing else reads it.
        return is_wrong(node) and not all(
            x.node.source and graph.uses[x] == 1 for x in node.inputs[1:]
        )
    return is_wrong(node) or bool(node.definition.needs_core(node, False))


def _multiplications(node: Node) -> float:
    """Of a dense matmul. For operands m x k and k x n, m*k*n is sqrt(mk * kn * mn)."""
    if not node.definition.is_product:
        return 0
    operands = (list(node.inputs) * 2)[:2]  # self-attention has one input
    if any(x.node.source and x.node.source.is_sparse for x in operands):
        return 0
    results, first, second = map(_size, [Value(node), *operands])
    if node.definition.parameters:
        return results * second / node.attr("num_hidden")
    return math.sqrt(results * first * second)


def _size(value: Value) -> float:
    shape = value.node.shapes[value.slot] if value.node.shapes else None
    return math.inf if shape is None else math.prod(shape)
