"""Finds, from a graph's structure alone, the products that must keep float32's precision.

A product is a matmul, a convolution or an RNN. 16 bits are only for hidden activations, so a
forward walk finds what each value is computed from, and a backward walk finds what reads it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, IntEnum, auto

from ..._dtypes import FLOAT32, HALVES
from ..._ir.annotations import EDGE, FLOAT, HALF, HIDDEN, SAMPLE, edge_kind
from ..._ir.graph import Graph, Node, Role, Value
from ..._ops import Precision
from ..._ops.dtype_rules import Setting, precision_of, why_float32

# The reasons that `amp.explain` prints.
FROM_INPUTS = "it computes from inputs and constants alone"
FOLLOWS = "its inputs are float32"
GUARDED = "the guard found that rounding would wipe out its information"
_IS_A_FILTER = "it is a fixed filter whose result is read in float32"
_SCALES_THE_RESULT = "it applies a table to what leaves the model"
_TAKES_A_SHAPE = "it takes only its shape from an activation"
_LEAVES = "its result leaves the model"
_IS_READ = "a float32 operator reads its result"
_MUST_DIFFER = "a maximum, a sort or a guarded layer needs the small differences in its result"
_TRAINED = Role.WEIGHT, Role.GUARDED


class _Dependence(IntEnum):
    """What a value depends on, in rising order."""

    #: Only the model's inputs, and constants.
    INPUTS = 0
    FROZEN_PARAMETER = 1
    TRAINED_WEIGHT = 2
    #: The output of a layer, which makes the value a hidden activation.
    LAYER = 3


class _Need(Flag):
    """Which operators read a value with no product in between, and so need it to be precise."""

    NONE = 0
    #: A float32 operator between two layers reads it.
    OPERATOR = auto()
    #: It reaches an output of the model, or a loss.
    OUTPUT = auto()
    #: Elements that differ must still differ after rounding, even through a BatchNorm.
    DISTINCT = auto()
    #: It reaches an operator such as a comparison, a root or a division, which is steep near zero.
    SINGULAR = auto()
    #: A zero must be exactly zero. That holds for an output too, since anything may read it.
    EXACT = auto()


@dataclass
class Exceptions:
    """The nodes that get more precision than their operator's definition gives them."""

    #: Nodes that run wholly in float32, each with the reason.
    float32: dict[Node, str] = field(default_factory=dict)
    #: Products that take 16-bit operands and return float32, each with the reason.
    sums: dict[Node, str] = field(default_factory=dict)
    #: Those of `sums` that must not use Winograd, which leaves noise where the true sum is zero.
    exact: set[Node] = field(default_factory=set)
    #: All the products that do take 16-bit operands, in the graph's order.
    rounded: list[Node] = field(default_factory=list)


def find_exceptions(
    graph: Graph, setting_of: Callable[[Node], Setting], are_read: bool = True
) -> Exceptions:
    """`are_read` says that the graph's outputs are returned to the user in float32."""
    search = _Search(graph, setting_of, are_read)
    found = search.walk_back()
    # A weight that is a fixed filter in one product is one in all, as when SSIM applies its window
    # to both the target and the prediction. The second walk knows all the filters from the start.
    if any(weight_of(node) in search.filters for node in found.rounded if search.filters):
        found = search.walk_back()
    return found


def weight_of(product: Node) -> Node | None:
    """The parameter that a product's weight is, or is computed from; of several, the first."""
    for node in (v.node for i in product.definition.weight_inputs for v in product.inputs[i:][:1]):
        while node.inputs and not node.definition.is_product:
            node = node.inputs[0].node
        if node.is_parameter:
            return node
    return None


class _Search:
    def __init__(self, graph: Graph, setting_of: Callable[[Node], Setting], are_read: bool) -> None:
        """Does the forward walk."""
        self.graph, self.setting_of, self.are_read = graph, setting_of, are_read
        self.depends: dict[Node, _Dependence] = {}
        #: Nodes that are float32 whatever reads them, and products that may take 16 bits.
        self.float32: dict[Node, str] = {}
        self.candidates: set[Node] = set()
        #: Values that no neural network has computed since they were the model's inputs, or the
        #: arguments of a loss. Each maps to whether a frozen product has been applied to it.
        self.unlearned: dict[Node, bool] = {}
        #: The frozen weights that were found to be fixed filters, such as a blur.
        self.filters: set[Node | None] = set()
        for node in graph.nodes:
            self.depends[node] = self._dependence(node)
            if (is_filtered := self._filtering(node)) is not None:
                self.unlearned[node] = is_filtered
            if node.definition.is_product and not why_float32(
                node.op, node.attrs, setting_of(node)
            ):
                if _is_listed(node, setting_of(node)) or self.depends[node] is _Dependence.LAYER:
                    self.depends[node] = _Dependence.LAYER
                    self.candidates.add(node)
                else:
                    self.float32[node] = FROM_INPUTS
            elif are_read and node.inputs and not _operands(node):
                self.float32[node] = _TAKES_A_SHAPE

    def _dependence(self, node: Node) -> _Dependence:
        if source := node.source:
            if HIDDEN in node.attrs:
                return _Dependence.LAYER
            if source.role in _TRAINED or source.dtype in HALVES:
                return _Dependence.TRAINED_WEIGHT if source.is_parameter else _Dependence.LAYER
            is_frozen = source.role in (Role.FROZEN, Role.KEPT)
            return _Dependence.FROZEN_PARAMETER if is_frozen else _Dependence.INPUTS
        if node.definition.is_boolean:
            return _Dependence.INPUTS
        most = max((self.depends[v.node] for v in _operands(node)), default=_Dependence.INPUTS)
        if _narrows(node):
            return max(most, _Dependence.TRAINED_WEIGHT)
        # A layer's output is a hidden activation even if that layer stays in float32.
        is_learned = most > _Dependence.FROZEN_PARAMETER or self._has_frozen_weight(node)
        is_layer = node.definition.is_product and is_learned
        return _Dependence.LAYER if is_layer or (node.subgraphs and most) else most

    def _has_frozen_weight(self, node: Node) -> bool:
        is_layer = node.definition.is_product and bool(node.definition.parameters)
        return is_layer and self.depends[node.inputs[1].node] is _Dependence.FROZEN_PARAMETER

    def _filtering(self, node: Node) -> bool | None:
        """The node's entry in `unlearned`, or None if a neural network computes its value."""
        op = node.definition
        if node.source:
            # A `HIDDEN` input is listed too: what shows its reader to be a filter may be elsewhere.
            return None if node.source.role in _TRAINED else False
        if op.is_boolean or edge_kind(node) == FLOAT:
            return False
        operands = [self.unlearned.get(value.node) for value in _operands(node)]
        if None in operands or node.op in ("Embedding", "RNN") or node.subgraphs:
            return None
        # A frozen product that an activation or a norm follows is a layer, and not a filter.
        if any(operands) and (op.is_activation or op.is_batch_norm or _is_norm(node)):
            return None
        return op.is_product or any(operands)

    def walk_back(self) -> Exceptions:
        found = Exceptions(dict(self.float32))
        needs: dict[Node, _Need] = defaultdict(lambda: _Need.NONE)
        if self.are_read:
            needs.update((value.node, _Need.OUTPUT | _Need.EXACT) for value in self.graph.outputs)
        for node in (node for node in reversed(self.graph.nodes) if not node.source):
            need, setting = needs[node], self.setting_of(node)
            if node in self.candidates:
                passed = self._decide(node, need, setting, found)
            else:
                passed = _need_of_operands(node, need, setting)
                if _Need.DISTINCT in need and _is_norm(node):
                    found.float32[node] = _MUST_DIFFER
            for value in _operands(node):
                needs[value.node] |= passed
            for value in (v for i, v in enumerate(node.inputs) if i in node.definition.selectors):
                needs[value.node] |= _Need.OPERATOR | _Need.EXACT
        found.rounded.reverse()
        return found

    def _decide(self, product: Node, need: _Need, setting: Setting, found: Exceptions) -> _Need:
        """Enters a product that may take 16 bits in `found`. Returns what its operands need."""
        weight = weight_of(product)
        if weight and weight.source and weight.source.role is Role.GUARDED:
            found.float32[product] = GUARDED
            return _Need.OPERATOR | _Need.DISTINCT
        if _Need.OUTPUT in need and self._applies_a_constant(product):
            found.float32[product] = _SCALES_THE_RESULT
            return need
        if weight and self._is_filter(product, weight, need) and not _is_listed(product, setting):
            self.filters.add(weight)
            found.float32[product] = _IS_A_FILTER
            return need | _Need.OPERATOR
        why = _LEAVES if _Need.OUTPUT in need else _IS_READ
        why = _MUST_DIFFER if _Need.DISTINCT in need else why
        # Stock's 16-bit kernels always round their result, so only a float32 product is precise.
        # That is too slow to do for every product whose result some float32 operator reads.
        if not setting.has_wide_sums and why is not _IS_READ:
            found.float32[product] = why
            return _Need.NONE
        found.rounded.append(product)
        if need and setting.has_wide_sums:
            found.sums[product] = why
            if _Need.EXACT in need:
                found.exact.add(product)
        return _Need.NONE

    def _applies_a_constant(self, product: Node) -> bool:
        """Whether it multiplies a hidden activation by a matrix that is not a layer's weight."""
        low, high = sorted(self.depends[value.node] for value in (list(product.inputs) * 2)[:2])
        is_mixed = low <= _Dependence.FROZEN_PARAMETER and high is _Dependence.LAYER
        return is_mixed and not self._has_frozen_weight(product)

    def _is_filter(self, product: Node, weight: Node, need: _Need) -> bool:
        """Whether a product's weight is a fixed filter, such as a blur or a count of pixels."""
        # A frozen dense layer whose result is only returned is a classifier's head, not a filter.
        is_read = (_Need.SINGULAR if product.op == "FullyConnected" else _Need.EXACT) in need
        is_fixed = product in self.unlearned or weight in self.filters
        return is_fixed and weight.dtype == FLOAT32 and is_read


def _is_listed(node: Node, setting: Setting) -> bool:
    """Whether the user has named the operator in `target_precision_ops`."""
    return setting.policy is not None and node.op in setting.policy.low_ops


def _is_norm(node: Node) -> bool:
    return node.definition.precision is Precision.NORM


def _operands(node: Node) -> list[Value]:
    """The inputs whose values the node reads, as opposed to only their shapes or dtypes."""
    inputs = node.inputs[:1] if EDGE in node.attrs else node.inputs
    return [value for i, value in enumerate(inputs) if i not in node.definition.shape_only]


def _narrows(node: Node) -> bool:
    """Whether the model itself asks for 16 bits here, with a cast or `half_function`."""
    return node.attrs.get("dtype") in HALVES or edge_kind(node) == HALF


def _need_of_operands(node: Node, need: _Need, setting: Setting) -> _Need:
    """What a node that is not a 16-bit product needs of its operands, if `need` is asked of it."""
    op = node.definition
    if _narrows(node):
        return _Need.NONE
    if SAMPLE in node.attrs:
        return _Need.DISTINCT
    if op.is_loss_head:
        return _Need.OUTPUT | _Need.EXACT
    if EDGE in node.attrs:
        return need | _Need.OPERATOR if edge_kind(node) == FLOAT else need
    # A norm removes its input's offset and scale, so its readers' needs do not reach that input.
    if _is_norm(node) and precision_of(node.op, node.attrs, setting.policy) is Precision.NORM:
        return _Need.OPERATOR
    if op.is_batch_norm:
        need &= _Need.OUTPUT | _Need.DISTINCT
    # Rounding makes ties. Each tie gets a maximum's whole gradient, and a sort prefers the first.
    if op.ties_change == "result" or (op.ties_change and node.wants_gradient):
        need |= _Need.DISTINCT
    if op.precision is Precision.FP32 and not op.is_smooth:
        need |= _Need.SINGULAR | _Need.EXACT
    is_float32 = op.is_product or node.attrs.get("dtype") == FLOAT32
    if is_float32 or why_float32(node.op, node.attrs, setting):
        need |= _Need.OPERATOR
    # The gradient of a ReLU, `clip` or maximum is a comparison, which Winograd's noise can flip.
    return need | _Need.EXACT if need and node.wants_gradient else need
