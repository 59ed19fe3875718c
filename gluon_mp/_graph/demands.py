"""Finds, from a graph's structure, the products that must keep float32's precision.

16 bits are for hidden activations. One walk forwards finds what each value comes from, and one
backwards finds what reads it with no product between.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from .._dtypes import FLOAT32, HALVES
from .._policy.fp32_operators import YES_OR_NO
from .._policy.rules import Setting, kind_of, why_float32
from .._policy.table import (
    BATCH_NORMS,
    LAYER_PRODUCTS,
    LOSS_HEADS,
    PRODUCTS,
    SHAPE_ONLY,
    Kind,
)
from . import marks
from .graph import Graph, Node, Role, Value

FROM_INPUTS = "it computes from inputs and constants alone"
FOLLOWS = "its inputs are float32"
_SCALES_THE_RESULT = "it applies a table to what leaves the model"
_TAKES_A_SHAPE = "it takes only its shape from an activation"
_LEAVES = "its result leaves the model"
_IS_READ = "a float32 operator reads its result"


class _Origin(IntEnum):
    """The most that a value has met."""

    TABLE = 0
    FROZEN = 1
    WEIGHT = 2
    HIDDEN = 3


class _Demand(IntEnum):
    NONE = 0
    #: A float32 operator between two layers reads it.
    OPERATOR = 1
    #: An output or a loss does.
    OUTPUT = 2


class Demands(NamedTuple):
    """Nodes that would run in 16 bits, each with the reason why it does not."""

    #: These run in float32.
    float32: dict[Node, str]
    #: These products take 16 bits, and give their float32 sums.
    sums: dict[Node, str]


def find_demands(graph: Graph, setting_of: Callable[[Node], Setting], are_read: bool) -> Demands:
    """`are_read` says that the graph's outputs are float32, for a user to read."""
    found = Demands({}, {})
    origins: dict[Node, _Origin] = {}
    narrow: set[Node] = set()
    for node in graph.nodes:
        setting = setting_of(node)
        origin = origins[node] = _origin_of(node, origins)
        if node.op in PRODUCTS and not why_float32(node.op, node.attrs, setting):
            is_listed = setting.policy is not None and node.op in setting.policy.low_ops
            if is_listed or origin > _Origin.FROZEN or _has_frozen_weight(node, origins):
                origins[node] = _Origin.HIDDEN
                narrow.add(node)
            else:
                found.float32[node] = FROM_INPUTS
        elif are_read and node.inputs and not _operands(node):
            found.float32[node] = _TAKES_A_SHAPE

    demands: dict[Node, _Demand] = defaultdict(lambda: _Demand.NONE)
    if are_read:
        demands.update((value.node, _Demand.OUTPUT) for value in graph.outputs)
    for node in reversed(graph.nodes):
        demand, setting = demands[node], setting_of(node)
        if node not in narrow:
            passed = _passed_on(node, demand, setting)
        elif demand is _Demand.OUTPUT and _applies_a_table(node, origins):
            found.float32[node], passed = _SCALES_THE_RESULT, demand
        else:
            passed = _Demand.NONE
            if demand and setting.has_wide_sums:
                found.sums[node] = _LEAVES if demand is _Demand.OUTPUT else _IS_READ
            elif demand is _Demand.OUTPUT:
                # Stock's kernels round their sums. Only an output is worth a float32 product.
                found.float32[node] = _LEAVES
        for value in _operands(node):
            demands[value.node] = max(demands[value.node], passed)
    return found


def _operands(node: Node) -> list[Value]:
    """The inputs whose values it reads."""
    inputs = node.inputs[:1] if marks.EDGE in node.attrs else node.inputs
    lenders = SHAPE_ONLY.get(node.op, ())
    return [value for i, value in enumerate(inputs) if i not in lenders]


def _narrows(node: Node) -> bool:
    """Whether the model itself asks for 16 bits here."""
    return node.attrs.get("dtype") in HALVES or node.attrs.get(marks.EDGE, "").startswith(
        marks.HALF
    )


def _origin_of(node: Node, origins: dict[Node, _Origin]) -> _Origin:
    if source := node.source:
        if source.role is Role.WEIGHT or (source.is_parameter and source.dtype in HALVES):
            return _Origin.WEIGHT
        if source.dtype in HALVES:
            return _Origin.HIDDEN
        return _Origin.FROZEN if source.role in (Role.FROZEN, Role.KEPT) else _Origin.TABLE
    if node.op in YES_OR_NO:
        return _Origin.TABLE
    origin = max((origins[value.node] for value in _operands(node)), default=_Origin.TABLE)
    if _narrows(node):
        return max(origin, _Origin.WEIGHT)
    # A layer that stays float32 gives hidden activations all the same.
    is_layer = node.op in PRODUCTS and (
        origin > _Origin.FROZEN or _has_frozen_weight(node, origins)
    )
    return _Origin.HIDDEN if is_layer or (node.subgraphs and origin > _Origin.TABLE) else origin


def _has_frozen_weight(node: Node, origins: dict[Node, _Origin]) -> bool:
    return node.op in LAYER_PRODUCTS and origins[node.inputs[1].node] is _Origin.FROZEN


def _applies_a_table(node: Node, origins: dict[Node, _Origin]) -> bool:
    low, high = sorted(origins[value.node] for value in (*node.inputs, *node.inputs)[:2])
    return (
        low <= _Origin.FROZEN and high is _Origin.HIDDEN and not _has_frozen_weight(node, origins)
    )


def _passed_on(node: Node, demand: _Demand, setting: Setting) -> _Demand:
    """What a node that is no 16-bit product asks of its operands."""
    if _narrows(node):
        return _Demand.NONE
    if node.op in LOSS_HEADS:
        return _Demand.OUTPUT
    if marks.EDGE in node.attrs:
        is_float = node.attrs[marks.EDGE].startswith(marks.FLOAT)
        return max(demand, _Demand.OPERATOR) if is_float else demand
    # What is normalised has lost its offset and its scale, which are what 16 bits would spoil.
    if kind_of(node.op, node.attrs, setting.policy) is Kind.NORM:
        return _Demand.OPERATOR
    if (
        node.op in PRODUCTS
        or node.attrs.get("dtype") == FLOAT32
        or why_float32(node.op, node.attrs, setting)
    ):
        return max(demand, _Demand.OPERATOR)
    return _Demand.NONE if node.op in BATCH_NORMS and demand is _Demand.OPERATOR else demand
