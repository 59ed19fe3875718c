"""Finds what models spell out in many elementwise operators: GELU, and a mask's constant.

There are too many ways to write either for a list of patterns, so the formula is evaluated.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._dtypes import HALVES
from .building import layer
from .graph import CAST, Graph, Node, Value
from .precision import STOCK

_erf = np.vectorize(math.erf)
#: Functions of an operator's inputs and then its scalar. All are smooth, so that a few points
#: tell one formula from another.
_BY_NAMES: dict[str, Callable[..., Any]] = {
    "elemwise_add broadcast_add _npi_add _plus_scalar _npi_add_scalar": np.add,
    "elemwise_sub broadcast_sub _npi_subtract _minus_scalar": np.subtract,
    "elemwise_mul broadcast_mul _npi_multiply _mul_scalar _npi_multiply_scalar": np.multiply,
    "_div_scalar _npi_true_divide_scalar": np.divide,
    "_power_scalar _npi_power_scalar": np.power,
    "_rminus_scalar": lambda x, scalar: scalar - x,
    "negative": np.negative,
    "square _npi_square": np.square,
    "tanh _npi_tanh": np.tanh,
    "erf": _erf,
    CAST: np.positive,
}
_FUNCTIONS = {op: function for ops, function in _BY_NAMES.items() for op in ops.split()}
_FILLED = {"ones_like": 1.0, "zeros_like": 0.0}
_DEEPEST = 14

_POINTS = np.concatenate([np.linspace(-6, 6, 37), [-100, -20, 20, 100]])
_CUBIC = math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)
_GELUS = {
    "gelu": _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
    "tanh_gelu": _POINTS / 2 * (1 + np.tanh(_CUBIC)),
}


def _evaluate(value: Value, known: dict[Value, Any], room: int = _DEEPEST) -> Any:
    """`value` as a function of the `known` ones; None if it depends on anything else."""
    node = value.node
    if value in known or STOCK in node.attrs or not room:
        return known.get(value)
    function = _FUNCTIONS.get(_name(node))
    known[value] = _FILLED.get(node.op)
    if function:
        operands = [_evaluate(operand, known, room - 1) for operand in node.inputs]
        if all(operand is not None for operand in operands):
            scalar = [float(node.attrs["scalar"])] if "scalar" in node.attrs else []
            with np.errstate(all="ignore"):
                known[value] = function(*operands, *scalar)
    return known[value]


def _name(node: Node) -> str:
    return node.attrs["act_type"] if node.op == "Activation" else node.op


def _is_16_bit(value: Value, room: int = 6) -> bool:
    """Or else a 16-bit product's float32 sums, a few steps on."""
    inputs = value.node.inputs
    return value.dtype in HALVES or bool(room and inputs and _is_16_bit(inputs[0], room - 1))


def fuse_gelu(graph: Graph) -> Graph:
    """A product that is GELU, in either form, of a 16-bit value."""

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if _FUNCTIONS.get(node.op) not in (np.multiply, np.divide) or not node.types[0].rank:
            return None
        result = Value(node.but(inputs=inputs))
        for x in _factors(result):
            y = _evaluate(result, {x: _POINTS}) if _is_16_bit(x, 1) else None
            if y is None or x.rank != result.rank:
                continue
            for op, expected in _GELUS.items():
                if np.allclose(y, expected, rtol=0, atol=1e-4):
                    return layer(node, op, [x])
        return None

    return graph.rewrite(rule)


def _factors(product: Value, room: int = 4) -> list[Value]:
    node = product.node
    if not room or (node.op != CAST and _FUNCTIONS.get(node.op) not in (np.multiply, np.divide)):
        return []
    return [found for value in node.inputs for found in [value, *_factors(value, room - 1)]]


def fuse_fills(graph: Graph) -> Graph:
    """`where` between 16-bit values and a constant, which then needs no array."""

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.op != "where" or STOCK in node.attrs:
            return None
        condition, first, second = inputs
        for is_true, filled, kept in ((True, first, second), (False, second, first)):
            value = _evaluate(filled, {})
            if value is not None and _is_16_bit(kept) and condition.rank == (kept.rank or -1):
                return layer(node, "fill", [kept, condition], value=float(value), where=is_true)
        return None

    return graph.rewrite(rule)
