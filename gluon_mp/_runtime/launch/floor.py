"""Leaves a short graph to stock's float32 kernels if it would be slower in 16 bits.

A long graph gains from fusing its layers, and the core picks each layer's kernel (math/cost.cc). In
a short one, the casts at its edges and the launch itself can cost more than 16 bits gain. The
estimate counts each side's basic operations from shapes alone, so every run makes the same choice.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import mxnet as mx

from ..._compiler.backends import NATIVE, Target
from ..._compiler.symbol_io import symbols
from ..._dtypes import BFLOAT16, FLOAT32
from ..._ir import annotations
from ..._ir.graph import VARIABLE, Graph, Node, Source, Value, is_channels_last
from ..._native import costs, machine
from ..._native.costs import Pass
from ..._ops import PRODUCTS, Precision, definition
from .input_specs import InputSpec

#: A graph with more operators is never left to stock. Nor is one that takes stock fewer cycles than
#: `LEAST_CYCLES`, about a quarter of a millisecond, where Python takes most of either side's time.
_MOST_OPERATORS, LEAST_CYCLES = 12, 6e5
#: The products that may go to stock. Its `Deconvolution` can crash, and what replaces it in
#: float32 is slow (`wrong_gradients.as_convolution`).
_ESTIMATED = {"Convolution", "FullyConnected", "dot", "_np_dot"}

#: Cycles for each SIMD multiply-add, element or call. They were fitted to timings of 786 draws of
#: benchmarks/random_layers.py on one thread of an Ice Lake Xeon. Our rates for a matmul's result
#: and trained weight were then raised, to match timings on two threads.
STOCK = {
    **{"matmul": 0.71, "operand": 1.4, "product": 3.4, "weight": 2.5, "trained weight": 1.7},
    **{"direct": 0.83, "depthwise": 29, "reordered": 2.9, "reordered weight": 8.4},
    **{"im2col matmul": 0.81, "packed": 1, "calls": 1400, "streamed": 2.3},
    **{"im2col": 2.6, "col2im": 5.5, "rows": 5},
    **{"norm": 66, "batch norm": 8.9, "other": 4},
}
OURS = {
    **{"matmul": 0.6, "operand": 2, "product": 3.4, "weight": 1.1, "trained weight": 3.4},
    **{"convolution": 1.1, "streamed": 0.65, "packed": 6.2, "other": 2.4, "transposed": 2},
}
#: The rates that differ with 8 SIMD lanes, where stock's matmul is as near the CPU's peak as ours.
#: They were fitted to 110 draws of `Dense` on two threads of a Zen 3.
_OURS_WITH_AVX2 = {**OURS, "matmul": 0.68, "weight": 1.8}
#: The cycles that our launch takes beyond stock's. The other threads wait meanwhile, but a short
#: graph keeps only a few of them busy.
_LAUNCH, _EAGER_LAUNCH, _BUSY_THREADS = 2e5, 1.5e6, 4
#: The estimates for a convolution can be off by this factor, so it must seem to gain as much.
_CONVOLUTION_MARGIN = 1.75


class Counts(NamedTuple):
    stock: Counter[str]
    ours: Counter[str]


class Floor:
    """Decides for a symbol, given its JSON nodes. If `is_eager`, stock would also save a trace."""

    def __init__(self, symbol: mx.sym.Symbol, nodes: list[dict[str, Any]], is_eager: bool) -> None:
        self._symbol, self._launch = symbol, _EAGER_LAUNCH if is_eager else _LAUNCH
        self._is_slower = functools.lru_cache(256)(self._compare)
        operators = [node for node in nodes if node["op"] != VARIABLE]
        products = {node["op"] for node in operators} & PRODUCTS
        is_known = len(operators) <= _MOST_OPERATORS and bool(products) and products <= _ESTIMATED
        self._is_short = is_known and not any(map(_may_cast, operators))

    def may_apply(self, specs: Sequence[InputSpec], target: Target) -> bool:
        """False if the graph runs in 16 bits at any size. float16 on a CPU is for debugging."""
        policy = target.setting.policy
        if not (policy and policy.dtype == BFLOAT16 and not policy.low_ops and self._is_short):
            return False
        is_float32 = all(spec.dtype == FLOAT32 and not spec.is_sparse for spec in specs)
        return is_float32 and target.backend is NATIVE and not costs.is_engine_forced()

    def applies(self, arrays: Sequence[Any], specs: tuple[InputSpec, ...], training: bool) -> bool:
        return self._is_slower(specs, training, LEAST_CYCLES, *[x.shape for x in arrays])

    def _compare(
        self, specs: tuple[InputSpec, ...], training: bool, least: float, *shapes: Any
    ) -> bool:
        inputs = zip(self._symbol.list_inputs(), shapes, specs, strict=True)
        sources = {name: Source(FLOAT32, s, x.role, x.wants_gradient) for name, s, x in inputs}
        graph = symbols.read(self._symbol, sources)[0]
        is_sized = all(_size(x) for node in graph.nodes for x in [*node.inputs, Value(node)])
        if not is_sized or any(map(is_channels_last, graph.nodes)):
            return False
        counts = count(graph)
        # Stock's direct kernels reorder a weight in inference. Unless that has four axes, stock can
        # then no longer write to it, as `load_parameters` does.
        ranks = {len(_shape(node.inputs[1])) for node in graph.nodes if node.op == "Convolution"}
        if not training and "direct" in counts.stock and ranks != {4}:
            return False
        stock = sum(STOCK[name] * n for name, n in counts.stock.items())
        rates = _OURS_WITH_AVX2 if costs.lanes() == 8 else OURS
        ours = sum(rates[name] * n for name, n in counts.ours.items())
        margin = _CONVOLUTION_MARGIN if "convolution" in counts.ours else 1
        launch = self._launch * min(machine.thread_count(), _BUSY_THREADS)
        return least <= stock < margin * ours + launch


def _may_cast(node: dict[str, Any]) -> bool:
    is_cast = definition(node["op"]).precision is Precision.CAST
    return is_cast or "subgraphs" in node or annotations.EDGE in node.get("attrs", {})


def count(graph: Graph) -> Counts:
    """The basic operations of a forward pass, and of a backward pass if it has gradients."""
    counts = Counts(Counter(), Counter())
    for node in (node for node in graph.nodes if node.inputs):
        op = node.definition
        if node.op == "Convolution":
            _count_convolution(node, Value(node) in graph.outputs, counts)
        elif op.is_product:
            _count_matmul(node, counts)
        else:
            size = _size(node.inputs[0]) * (3 if node.wants_gradient else 1)
            is_norm = op.precision is Precision.NORM
            counts.stock["norm" if is_norm else "batch norm" if op.is_batch_norm else "other"] += (
                size
            )
            counts.ours["other"] += size
    for value in graph.outputs:
        if "convolution" in counts.ours and not value.node.definition.is_product:
            counts.ours["transposed"] += _size(value) * (2 if value.node.wants_gradient else 1)
    return counts


def _shape(value: Value) -> tuple[int, ...]:
    return value.node.shapes[value.slot] or (0,)


def _size(value: Value) -> int:
    return math.prod(_shape(value))


def _passes(node: Node) -> list[Pass]:
    wanted = [True, *(value.node.wants_gradient for value in node.inputs[:2])]
    return [each for each, is_wanted in zip(Pass, wanted, strict=True) if is_wanted]


def _count_matmul(node: Node, counts: Counts) -> None:
    x, weight, y = map(_size, [*node.inputs[:2], Value(node)])
    passes = len(_passes(node))
    vectors = passes * math.isqrt(x * weight * y) // costs.lanes()
    for side in counts:
        side.update({"operand": passes * x, "product": passes * y, "weight": weight})
        side["trained weight"] += (passes - 1) * weight
    counts.stock["matmul"] += vectors
    counts.ours["matmul"] += vectors // 2 if machine.has_native_bfloat16() else vectors


def _count_convolution(node: Node, y_is_edge: bool, counts: Counts) -> None:
    x, y = node.inputs[0], Value(node)
    x_is_edge = bool(x.node.source)
    rank = len(_shape(x)) - 2
    defaults = {"kernel": 1, "stride": 1, "pad": 0, "dilate": 1}
    window = [node.ints(key, rank, default) for key, default in defaults.items()]
    shape = costs.ConvShape(_shape(x), _shape(y), node.attr("num_group", 1), *window)
    trained = _size(node.inputs[1]) * node.wants_gradient
    counts.ours["packed"] += trained
    for step in _passes(node):
        counts.ours["convolution"] += costs.convolution_cycles(shape, step, x_is_edge, y_is_edge)
        counts.ours["streamed"] += _size(x) * (1 + x_is_edge) + _size(y) * (1 + y_is_edge)
        counts.stock.update(_in_stock(shape, step, trained))


def _in_stock(s: costs.ConvShape, step: Pass, trained: int) -> dict[str, int]:
    """MXNet takes oneDNN's direct kernels only if the channels fill whole blocks."""
    (batch, inputs, *_), (_, outputs, *out), lanes = s.x, s.y, costs.lanes()
    each_in, each_out, taps = inputs // s.groups, outputs // s.groups, math.prod(s.kernel)
    pixels, weights = batch * math.prod(out), outputs * each_in * taps
    elements = math.prod(s.x) + math.prod(s.y)
    is_pointwise = taps == math.prod(s.stride) == 1 and not any(s.pad)
    is_image = inputs <= 3 and s.groups == 1 and not (is_pointwise or step is Pass.INPUT_GRADIENT)
    if each_in == each_out == 1 and s.groups % 8 == 0 and len(out) == 2:
        return {"depthwise": pixels * weights // lanes, "reordered": elements}
    for block in lanes, 8:
        if each_out % block == 0 and (each_in % block == 0 or is_image):
            direct = pixels * weights // block
            return {"direct": direct, "reordered": elements, "reordered weight": trained}
    columns = 0 if is_pointwise else pixels * inputs * taps
    return {
        "im2col matmul": pixels * weights // lanes,
        "packed": batch * weights,
        "calls": batch * s.groups,
        "streamed": elements,
        "col2im" if step is Pass.INPUT_GRADIENT else "im2col": columns,
        "rows": columns // out[-1],
    }
