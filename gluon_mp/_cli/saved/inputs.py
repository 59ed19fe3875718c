"""Reads `--input`, and makes a sample value for each input of a model."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet import nd

from ..._dtypes import FLOAT32, NAMES
from ..._export.stock_model import Draw, Edge, Layout, Shape
from ..._warnings import few
from ..errors import InputError, last_line

#: The most values in one input: 1 GiB of float32.
MOST_VALUES = 2**28
#: Operators that only move or copy values. Integers that they are given stay the same integers.
_MOVES = frozenset(
    {"Reshape", "Flatten", "expand_dims", "squeeze", "transpose", "SwapAxis", "reverse", "Cast"}
    | {"slice", "slice_axis", "SliceChannel", "Concat", "stack", "tile", "repeat", "_copy"}
    | {"BlockGrad", "broadcast_axis", "broadcast_to", "SequenceReverse"}
)
_RANGES = ("_arange", "_contrib_arange_like")


class Given(NamedTuple):
    """One `--input`. It has values only if it names a file."""

    shape: Shape
    values: np.ndarray | None = None


def parse(flags: Sequence[str], names: Sequence[str], params: Sequence[str]) -> dict[str, Given]:
    """Reads each `--input`. `names` are the inputs of the model that are not `params`."""
    data = [name for name in names if "label" not in name.lower()]
    given = {}
    for flag in flags:
        name, text = split(flag)
        if not name and len(data) != 1:
            raise InputError(f"--input {flag} needs a name before it, one of: {few(list(names))}")
        name = name or data[0]
        if name not in names:
            kind = "is a parameter of the model" if name in params else "is not in the model"
            raise InputError(f"--input {name} {kind}; its inputs are {few(list(names))}")
        if name in given:
            raise InputError(f"--input {name} is given twice")
        is_shape = re.fullmatch(r"[-\d\s,xX()\[\]]*", text)
        given[name] = Given(_shape(text, flag)) if is_shape else _read(Path(text).expanduser())
    return given


def split(flag: str) -> tuple[str, str]:
    """Splits NAME:VALUE, or NAME=VALUE. The name is empty if there is only a value."""
    name, *value = re.split("[:=]", flag, maxsplit=1)
    return (name.strip(), value[0].strip()) if value and not Path(flag).is_file() else ("", flag)


def _shape(text: str, flag: str) -> Shape:
    sizes = re.findall(r"-?\d{1,18}", text)
    if not sizes or min(shape := tuple(map(int, sizes))) < 1:
        raise InputError(f"--input {flag} needs sizes of at least 1, as in data:1,3,224,224")
    if math.prod(shape) > MOST_VALUES:
        raise InputError(
            f"--input {flag} has more than {MOST_VALUES:,} values; use a smaller batch"
        )
    return shape


def _read(file: Path) -> Given:
    if not file.is_file():
        raise InputError(f"--input {file} is neither a shape, such as 1,3,224,224, nor a file")
    try:
        values = np.lib.format.open_memmap(file, mode="r")  # it never unpickles
    except ValueError as error:
        raise InputError(
            f"{file} is not an array of numbers from numpy.save ({last_line(error)})"
        ) from error
    if values.dtype.kind not in "biuf" or not values.ndim or not 0 < values.size <= MOST_VALUES:
        raise InputError(
            f"{file} holds {values.dtype} in the shape {values.shape}; give a batch of 1 to "
            f"{MOST_VALUES:,} numbers"
        )
    if not max(-float(values.min()), float(values.max())) <= np.finfo(np.float32).max:
        raise InputError(f"{file} holds a NaN, an infinity, or a value beyond float32's range")
    return Given(values.shape, values)


def make(
    symbol: mx.sym.Symbol,
    params: Mapping[str, nd.NDArray],
    given: Mapping[str, Given],
    notes: list[str],
) -> tuple[dict[str, np.ndarray], Draw]:
    """Returns a value for each input, and a function that makes another in any shape.

    It raises an MXNetError if the shapes do not fit the model.
    """
    names = [name for name in dict.fromkeys(symbol.list_inputs()) if name not in params]
    if missing := [name for name in names if name not in given]:
        raise InputError(
            f"the model needs the input {few(missing)}, which is not in its parameters' file; add "
            f"--input {missing[0]}:SHAPE, with a shape such as 1,3,224,224, or a .npy file"
        )
    if not names:
        raise InputError("the model has no input besides its parameters")
    if unused := [name for name in given if name not in names]:
        notes.append(f"The outputs do not depend on --input {few(unused)}.")
    layout = Layout(symbol)
    shapes = layout.shapes({name: x.shape for name, x in {**params, **given}.items()})
    ranges = _integer_ranges(layout, shapes)
    dtype_of = _dtypes(layout, names)
    rng = np.random.default_rng(0)

    def draw(name: str, shape: Shape) -> np.ndarray:
        if (values := given[name].values) is not None:  # repeat its samples, or take the first few
            places = (np.arange(n) % m for n, m in zip(shape, values.shape, strict=True))
            values = values[np.ix_(*places)]
        elif name in ranges or np.dtype(dtype_of[name]).kind != "f":
            values = rng.integers(*ranges.get(name, (0, 100)), shape)
        else:
            values = rng.standard_normal(shape, np.float32)
        return np.array(values, dtype_of[name])

    inputs = {name: draw(name, given[name].shape) for name in given if name in names}
    for name, values in inputs.items():
        read = given[name].values
        is_integer = name in ranges or values.dtype.kind != "f"
        if is_integer and read is not None and not np.array_equal(read, values // 1):
            raise InputError(f"--input {name} must hold integers that fit in {values.dtype}")
    if all(given[name].values is not None and _is_constant(x) for name, x in inputs.items()):
        raise InputError(
            f"all the values of --input {few(list(inputs))} are equal, so a comparison would show "
            "nothing; give real data, or a shape for random values"
        )
    if random := [name for name in inputs if given[name].values is None]:
        notes.append(
            f"The values of {few(random)} are random; --input NAME:FILE.npy gives real ones."
        )
    return inputs, draw


def _is_constant(values: np.ndarray) -> bool:
    return values.size > 1 and values.min() == values.max()


def _dtypes(layout: Layout, names: Sequence[str]) -> dict[str, str]:
    """The dtype that the symbol declares for each input, or else float32, as MXNet assumes."""
    dtypes = dict.fromkeys(names, FLOAT32)
    for node in layout.nodes:
        if node["op"] == "null" and (code := int(node.get("attrs", {}).get("__dtype__", -1))) >= 0:
            dtypes[node["name"]] = NAMES[code]
        elif node["op"] == "softmax" and len(node["inputs"]) == 2:  # it takes only integer lengths
            lengths = layout.nodes[node["inputs"][1][0]]["name"]
            if dtypes.get(lengths) == FLOAT32:
                dtypes[lengths] = "int32"
    return dtypes


def _integer_ranges(layout: Layout, shapes: Mapping[Edge, Shape]) -> dict[str, tuple[int, int]]:
    """For each input that is used as ids or as lengths: its lowest value, and its highest + 1."""
    ranges: dict[str, tuple[int, int]] = {}
    for position in range(len(layout.nodes)):
        for edge, low, high in _integer_ports(layout, position, shapes):
            for source in _sources(layout, edge[0]):
                if source["op"] == "null" and low < high:
                    known = ranges.get(source["name"], (low, high))
                    ranges[source["name"]] = min(known[0], low), min(known[1], high)
    return ranges


def _integer_ports(
    layout: Layout, position: int, shapes: Mapping[Edge, Shape]
) -> Iterator[tuple[Edge, int, int]]:
    """The inputs of one node that are ids or lengths, each with its range."""
    node, edges = layout.nodes[position], layout.inputs_of(position)
    op, attrs = node["op"], node.get("attrs", {})
    first = shapes[edges[0]] if edges else ()
    if op in ("Embedding", "_contrib_SparseEmbedding", "one_hot"):
        yield edges[0], 0, int(attrs["depth" if op == "one_hot" else "input_dim"])
    elif len(edges) < 2 or not first:
        return
    elif op in ("take", "pick"):
        yield edges[1], 0, first[int(attrs.get("axis", 0 if op == "take" else -1))]
    elif op in ("SequenceMask", "SequenceLast", "SequenceReverse", "softmax"):
        yield edges[1], 1, first[int(attrs.get("axis", -1 if op == "softmax" else 0))] + 1
    elif op.startswith(("broadcast_lesser", "broadcast_greater")):  # a mask, as `arange < lengths`
        for steps, lengths in (edges, edges[::-1]):
            if any(source["op"] in _RANGES for source in _sources(layout, steps[0])):
                yield lengths, 1, max(shapes[steps], default=0) + 1


def _sources(layout: Layout, position: int) -> Iterator[dict]:
    """The nodes that a node's values come from, looking through operators that only move them."""
    waiting, seen = [position], {position}
    while waiting:
        node = layout.nodes[waiting.pop()]
        if node["op"] not in _MOVES:
            yield node
            continue
        is_join = node["op"] in ("Concat", "stack")
        new = {source for source, *_ in node["inputs"][: None if is_join else 1]} - seen
        waiting += new
        seen |= new
