"""Translates a whole model to ONNX, node by node."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..._mxnet.compat import onnx_table
from ..stock_model import Edge, StockModel
from . import arithmetic, boxes, layers, movement, recurrent  # noqa: F401  (they register)
from .builder import BATCH, TRANSLATIONS, Builder, Tensor, UnsupportedSetting
from .synonyms import SYNONYMS

_IR_VERSION = 7
#: Protocol buffers cannot hold more.
_MOST_BYTES = 2**31 - 2**24
#: Stock translates operators with these prefixes, but a random result cannot be compared.
_RANDOM = ("_random_", "_sample_")


class ExportError(Exception):
    """A model cannot be exported. The text says why, in one line."""


class Translated(NamedTuple):
    proto: onnx.ModelProto
    #: The name in `proto` of each of the symbol's values.
    names: dict[Edge, str]


def prefix_of(model: StockModel, position: int) -> str:
    """How the names start of all the ONNX nodes that are made for one of the symbol's nodes."""
    return f"{model.layout.nodes[position]['name']}#{position}/"


def translate(model: StockModel, axes: Mapping[str, int], outputs: Sequence[str]) -> Translated:
    """Builds the ONNX model, or raises an `ExportError` that names every unsupported operator.

    Args:
        model: The model. Its sample input gives the shapes.
        axes: The batch axis of each input whose batch size is to be free.
        outputs: A name for each of the model's outputs.
    """
    if sum(x.size * np.dtype(x.dtype).itemsize for x in model.params.values()) > _MOST_BYTES:
        raise ExportError("the parameters take more than the 2 GB that one ONNX file can hold")
    layout, batch, tensors = model.layout, model.batch_size(axes), _tensors(model, axes)
    results = defaultdict(list)
    for edge in layout.edges:
        results[edge[0]].append(tensors[edge])
    builders = [_batch_size(axes)] if axes else []
    unsupported: list[str] = []
    for position, node in enumerate(layout.nodes):
        names = [node["name"]]
        if node["op"] != "null":
            operands = [tensors[edge] for edge in layout.inputs_of(position)]
            prefix, attrs = prefix_of(model, position), node.get("attrs", {})
            op = SYNONYMS.get(node["op"], node["op"])
            builders.append(Builder(prefix, op, attrs, operands, results[position], batch))
            try:
                names = _translate_node(builders[-1], bool(unsupported))
            except UnsupportedSetting as error:
                unsupported.append(f"{node['op']} ({error})" if str(error) else node["op"])
        for index, name in enumerate(names[: len(results[position])]):
            tensors[position, index] = tensors[position, index]._replace(name=name)
    if unsupported:
        raise ExportError(
            "these operators of the model have no translation to ONNX: "
            + ", ".join(sorted(set(unsupported)))
        )
    nodes = [node for builder in builders for node in builder.nodes]
    ends = dict(zip(outputs, map(tensors.__getitem__, layout.outputs), strict=True))
    nodes += [helper.make_node("Identity", [end.name], [name]) for name, end in ends.items()]
    for node in nodes:
        node.name = node.output[0]
    used = {name for node in nodes for name in node.input}
    constants = [x for builder in builders for x in builder.constants if x.name in used]
    params = {name: x for name, x in model.params.items() if name in used}
    constants += [numpy_helper.from_array(x.asnumpy(), name) for name, x in params.items()]
    by_name = {tensor.name: tensor for tensor in tensors.values()}
    graph = helper.make_graph(
        nodes,
        "model",
        [_declare(name, by_name[name], batch) for name in model.inputs],
        [_declare(name, end, batch) for name, end in ends.items()],
        constants,
    )
    opsets = [helper.make_opsetid("", onnx_table.OPSET)]
    proto = helper.make_model(
        graph, producer_name="gluon_mp", opset_imports=opsets, ir_version=_IR_VERSION
    )
    return Translated(proto, {edge: tensor.name for edge, tensor in tensors.items()})


def _translate_node(builder: Builder, follows_unsupported: bool) -> list[str]:
    op = builder.op
    if op.startswith(_RANDOM) or not (op in TRANSLATIONS or op in onnx_table.OPERATORS):
        raise UnsupportedSetting
    shapes = [x.shape for x in (*builder.operands, *builder.results)]
    # Outside NumPy mode there are no scalars, and an empty shape is an unknown one.
    if not all(all(shape) and (shape or mx.util.is_np_shape()) for shape in shapes):
        if follows_unsupported:  # blame only the operator that made the shapes unknown
            return []
        raise UnsupportedSetting("its shape is not known before it runs")
    names = TRANSLATIONS.get(op, Builder.as_stock)(builder)
    return [names] if isinstance(names, str) else names


def _tensors(model: StockModel, axes: Mapping[str, int]) -> dict[Edge, Tensor]:
    """The dtype and the shape of each value. Two batch sizes show how each dimension grows."""
    layout, batch = model.layout, model.batch_size(axes)
    shapes, larger = model.shapes(axes, batch), model.shapes(axes, batch + 1)
    given = {name: x.dtype for name, x in {**model.params, **model.inputs}.items()}
    dtypes = layout.internals.infer_type_partial(**given)[1]
    tensors = {}
    for edge, dtype in zip(layout.edges, dtypes, strict=True):
        growth = tuple(b - a for a, b in zip(shapes[edge], larger[edge], strict=True))
        tensors[edge] = Tensor("", np.dtype(dtype or np.float32), shapes[edge], growth)
    return tensors


def _batch_size(axes: Mapping[str, int]) -> Builder:
    """Nodes that read the batch size from the first input, into the tensor `BATCH`."""
    builder, (name, axis) = Builder(f"{BATCH}/", "", {}, [], [], 0), next(iter(axes.items()))
    builder.slice(builder.make("Shape", name), axis, axis + 1, 0)
    builder.nodes[-1].output[0] = BATCH
    return builder


def _declare(name: str, tensor: Tensor, batch: int) -> onnx.ValueInfoProto:
    dims = [
        size if not growth else "batch" if (size, growth) == (batch, 1) else None
        for size, growth in zip(tensor.shape, tensor.growth, strict=True)
    ]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), dims)
