"""Builds the graph that the guard runs to get samples of a model's values.

Its outputs are small, evenly spaced slices of the values that 16 bits would round, taken before
they are rounded: each layer's input, weight and result, and the inputs of normalisations,
sums, differences, sines and cosines.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import FLOATS
from .._ir import annotations
from .._ir.graph import CAST, VARIABLE, Graph, Node, Replacement, Value, derive, is_channels_last
from .._mxnet.registry import is_extension
from .._native.signatures import drops_out
from .._ops import BATCH_NORMS, CONVOLUTIONS, LAYER_PRODUCTS, PRODUCTS, RANDOM, operators_where
from .._ops.dtype_rules import Setting
from .passes.keep_float32 import weight_of
from .passes.precision import rounded_products

#: The operators whose terms can cancel.
_SUMS = operators_where(lambda op: op.computes in ("add", "sub", "rsub"))
PERIODIC = operators_where(lambda op: op.computes in ("sin", "cos"))
_NORMALISATIONS = BATCH_NORMS | {"InstanceNorm"}
_READERS = _SUMS | PERIODIC
#: The native layers that pack a weight.
_PACKED = ("convolution", "dense")
#: A sample has about `_ROWS` positions. With many channels it has fewer, so that it holds about
#: `_VALUES` values, but never fewer than `_FEWEST_ROWS`.
_ROWS, _VALUES = 64, 2**12
_FEWEST_ROWS = 8


class Sample(NamedTuple):
    """A few positions (examples, pixels or time steps) of a tensor, with all its channels."""

    value: Value
    #: The axes that count as channels.
    channels: tuple[int, ...]
    #: Whether all positions come from the batch's first example, as InstanceNorm needs.
    is_of_one_example: bool = False

    def as_matrix(self, sampled: np.ndarray) -> np.ndarray:
        """Reshapes the sampled values to a row for each position and a column for each channel."""
        last = range(-len(self.channels), 0)
        columns = math.prod(sampled.shape[axis] for axis in self.channels)
        return np.moveaxis(sampled, self.channels, last).reshape(-1, columns)


@dataclass(eq=False)
class SampledLayer:
    """A convolution, matmul or RNN that has a weight and would run in 16 bits."""

    #: The name of the graph input that is this layer's weight.
    weight: str
    data: Sample
    #: The nearest earlier layers whose results flow into this layer's input, in the graph's order.
    sources: tuple["SampledLayer", ...]
    result: Sample
    #: A sample of the weight. Only ungrouped convolutions, dense layers and RNNs have one.
    weights: Sample | None = None
    #: The number of pixels that a convolution's filter covers.
    kernel_size: int = 1
    #: True for an RNN, whose matmul results go through sigmoids and are not sampled themselves.
    is_gated: bool = False
    #: False if it returns float32 sums, so that the operators after it compute in float32.
    rounds_result: bool = True
    #: Whether an earlier 16-bit layer leads to its input, if only through an attention's matmul.
    is_hidden: bool = False


Sources = tuple[SampledLayer, ...]


class Normalisation(NamedTuple):
    """A BatchNorm or an InstanceNorm whose input comes from the layers in `sources`."""

    data: Sample
    sources: Sources
    eps: float
    #: The running mean and variance. Empty if the layer normalises by the batch's own statistics.
    statistics: tuple[Sample, ...]


class Reader(NamedTuple):
    """A sum, a sine or a cosine whose operand comes from the layers in `sources`."""

    operand: Sample
    sources: Sources
    #: A sum's result. A sine has None: its operand's error is compared with one radian.
    total: Sample | None = None


@dataclass
class SamplePlan:
    """The places in a model that the guard tests, and the samples that those tests need."""

    training: bool
    layers: list[SampledLayer] = field(default_factory=list)
    normalisations: list[Normalisation] = field(default_factory=list)
    readers: list[Reader] = field(default_factory=list)
    #: The samples to compute. They are in the model's order, so each activation is freed early.
    samples: dict[Sample, None] = field(default_factory=dict)
    #: The samples that are whole inputs of the graph, which the guard reads without computing.
    inputs: set[Sample] = field(default_factory=set)

    def graph(self) -> Graph:
        """Returns a graph that outputs each of `samples`, without dropout or SyncBatchNorm."""
        return Graph([_sliced(sample) for sample in self.samples]).map(_without_side_effects)

    def take(self, value: Value, channels: Collection[int], of_one_example: bool = False) -> Sample:
        axes = tuple(axis % len(_shape(value)) for axis in channels)
        sample = Sample(value, axes, of_one_example)
        if value.node.source and len(axes) == value.rank:
            self.inputs.add(sample)
        else:
            self.samples[sample] = None
        return sample


def plan_samples(graph: Graph, setting: Setting, training: bool, reader: str) -> SamplePlan:
    """Finds the places in `graph` where rounding could destroy information.

    `reader` names the eager operator that will read the graph's outputs, or is empty.
    """
    found, rounded = SamplePlan(training), rounded_products(graph, setting)
    order: dict[SampledLayer, int] = {}
    # For each node that the guard may run, the nearest layers whose results flow into it.
    sources: dict[Node, Sources] = {}
    hidden: set[Node] = set()
    for node in graph.nodes:
        if _is_opaque(node) or any(value.node not in sources for value in node.inputs):
            continue
        read = [v.node for i, v in enumerate(node.inputs) if i not in node.definition.shape_only]
        operands = [sources[each] for each in read]
        before = tuple(sorted(set().union(*operands), key=order.__getitem__))
        sources[node] = () if node.op in PRODUCTS else before
        follows = bool(before) or not hidden.isdisjoint(read)
        if follows and not (node.op in PRODUCTS and weight_of(node)):
            hidden.add(node)
        values = [*node.inputs[:2], Value(node)]
        if not all(_shape(value) and value.dtype in FLOATS for value in values):
            continue
        if node in rounded and (weight := weight_of(node)):
            layer = _layer(node, weight, before, found)
            layer.rounds_result, layer.is_hidden = rounded[node], follows
            found.layers.append(layer)
            sources[node], order[layer] = (layer,), len(order)
        elif before and node.op in _NORMALISATIONS:
            found.normalisations.append(_normalisation(node, before, found))
        elif before and node.op in PERIODIC:
            found.readers.append(Reader(found.take(node.inputs[0], ()), before))
        elif before and node.op in _SUMS:
            found.readers += _terms(node, operands, before, found)
    for value in graph.outputs if reader in PERIODIC else ():
        if sources.get(value.node) and _shape(value):
            found.readers.append(Reader(found.take(value, ()), sources[value.node]))
    return found


def _terms(node: Node, operands: list[Sources], before: Sources, found: SamplePlan) -> list[Reader]:
    """The terms of a sum that come from layers, and whose rounding it may magnify."""
    # After float32 sums nothing is rounded, and a small result is often intended, as in a loss or
    # in 1 - p. What remains there is a difference of two results, or of one and a number.
    is_difference = all(operands) and (len(operands) > 1 or node.definition.computes == "sub")
    blamed = tuple(layer for layer in before if layer.rounds_result or is_difference)
    terms = [x for x, own in zip(node.inputs, operands, strict=True) if own and _shape(x)]
    # Terms that cancel are equally large, so one of all the inputs need not be looked at.
    terms = terms[: max(1, len(operands) - 1)] if blamed else []
    return [Reader(found.take(x, ()), blamed, found.take(Value(node), ())) for x in terms]


def stock_readers(planned: Graph, reader: str) -> list[Node] | None:
    """Lists the stock sums, sines and cosines that `plan_samples` may test.

    The core's screen (src/core/screen.h) sees native products, normalisations and sums.
    Returns None if `plan_samples` may test any other place, which no screen covers.
    """
    after_layer: set[Node] = set()
    found = []
    for node in planned.nodes:
        follows_layer = any(value.node in after_layer for value in node.inputs)
        is_stock_norm = follows_layer and node.op in _NORMALISATIONS
        is_stock_layer = node.op in PRODUCTS and annotations.FALLBACK in node.attrs
        # Only the exact test knows the axes of a weight in a product of two general operands.
        has_weight = node.op in ("batch_dot", "attention") and _has_weight(node)
        if is_stock_norm or is_stock_layer or has_weight or _is_opaque(node):
            return None
        if follows_layer and node.op in _READERS and node.dtype in FLOATS:
            found.append(node)
        if follows_layer or node.op in (*_PACKED, "recurrent"):
            after_layer.add(node)
    return found if after_layer and reader not in PERIODIC else None


def _has_weight(product: Node) -> bool:
    for value in product.inputs[:3]:
        node = value.node
        while node.inputs and node.op not in (*_PACKED, "recurrent", "batch_dot", "attention"):
            node = node.inputs[0].node
        if node.is_parameter:
            return True
    return False


def may_draw_random_numbers(planned: Graph) -> bool:
    """Whether running a graph of the native back end may advance MXNet's random generator."""
    return any(
        drops_out(node.op, node.attrs)
        if node.is_native
        else node.op in RANDOM or node.op in ("Dropout", "RNN") or "random" in node.op
        for node in planned.nodes
    )


def _is_opaque(node: Node) -> bool:
    """True for a CustomOp, control flow or an unknown operator, which may have side effects."""
    is_known = node.is_native or node.op in (VARIABLE, CAST) or not is_extension(node.op)
    return node.op == "Custom" or bool(node.subgraphs) or not is_known


def _shape(value: Value) -> tuple[int, ...]:
    """Returns a value's shape, or () if the shape is unknown or has an axis of size 0."""
    shape = value.node.shapes[value.slot] if value.node.shapes else None
    return shape if shape and min(shape) > 0 else ()


def _layer(node: Node, weight: Node, sources: Sources, found: SamplePlan) -> SampledLayer:
    data, weights = node.inputs[:2]
    channels: Sequence[int] = (-1,)
    if node.op not in LAYER_PRODUCTS:
        if weight_of(node.replace(inputs=[weights, weights])) is not weight:
            data, channels = weights, (0 if len(_shape(weights)) < 3 else -2,)
    elif node.op == "FullyConnected":
        if node.attr("flatten", True):
            channels = range(1, len(_shape(data)))
    elif node.op != "RNN" and not is_channels_last(node):
        channels = (1,)
    axis = 1 if node.op in CONVOLUTIONS and not is_channels_last(node) else -1
    operand, result = found.take(data, channels), found.take(Value(node), (axis,))
    layer = SampledLayer(weight.name, operand, sources, result)
    if node.op == "FullyConnected" or (node.op == "Convolution" and node.attr("num_group", 1) == 1):
        layer.weights = found.take(weights, (axis,))
        layer.kernel_size = math.prod(node.ints("kernel", 0, 1))
    elif node.op == "RNN":
        layer.weights, layer.is_gated = found.take(_first_gate(node), (1,)), True
    return layer


def _first_gate(node: Node) -> Value:
    """Slices the first gate's input-to-hidden matrix out of an RNN's flat parameter vector."""
    shape = node.attr("state_size"), _shape(node.inputs[0])[-1]
    flat = derive("slice", node.inputs[1:2], begin=(0,), end=(math.prod(shape),))
    return Value(derive("Reshape", [flat], shape=shape).node.replace(shapes=[shape]))


def _normalisation(node: Node, sources: Sources, found: SamplePlan) -> Normalisation:
    is_instance = node.op == "InstanceNorm"
    data = found.take(node.inputs[0], (node.attr("axis", 1),), of_one_example=is_instance)
    is_running = not is_instance and (not found.training or node.attr("use_global_stats"))
    statistics = tuple(found.take(value, (0,)) for value in node.inputs[3:] if is_running)
    return Normalisation(data, sources, node.attr("eps", 1e-3), statistics)


def _sliced(sample: Sample) -> Value:
    """Returns a strided slice that takes a sample's positions, evenly spaced along each axis.

    The shortest axis is sliced first, so that longer axes make up for positions that it lacks.
    """
    shape = _shape(sample.value)
    columns = math.prod(shape[axis] for axis in sample.channels)
    rows: float = max(_FEWEST_ROWS, min(_ROWS, _VALUES / columns))
    begin, end, step = [0] * len(shape), list(shape), [1] * len(shape)
    axes = sorted(set(range(len(shape))) - set(sample.channels), key=shape.__getitem__)
    if sample.is_of_one_example:
        end[axes.pop(axes.index(0))] = 1
    for done, axis in enumerate(axes):
        count = min(shape[axis], math.ceil(rows ** (1 / (len(axes) - done)) - 1e-6))
        step[axis] = shape[axis] // count
        span = (count - 1) * step[axis] + 1
        begin[axis] = (shape[axis] - span) // 2
        end[axis], rows = begin[axis] + span, max(1, rows / count)
    attrs: dict[str, Any] = {"begin": tuple(begin), "end": tuple(end), annotations.SAMPLE: 1}
    return derive("slice", [sample.value], step=tuple(step), **attrs)


def _without_side_effects(node: Node) -> Replacement:
    if node.op == "Dropout":  # the guard would mistake the mask for variation in the data
        return node.inputs[:1]
    if node.op == "RNN":
        return node.replace(attrs={**node.attrs, "p": "0"})
    if node.op == "_contrib_SyncBatchNorm":  # it would block until the other devices call it too
        attrs = {key: value for key, value in node.attrs.items() if key not in ("key", "ndev")}
        return node.replace(op="BatchNorm", attrs=attrs)
    return None


def without_weight_cache(planned: Graph) -> Graph:
    """Tells a graph's layers not to cache their packed weights, because it runs only once."""

    return planned.map(
        lambda node: node.replace(attrs={**node.attrs, "once": "1"}) if node.op in _PACKED else None
    )
