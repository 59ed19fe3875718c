"""Translations of operators that move or select values, where stock's are wrong or missing."""

import numpy as np

from .builder import Builder, UnsupportedSetting, translates

#: As the end of a slice, it means the end of the axis.
_LARGEST = np.iinfo(np.int64).max


@translates("Reshape", "reshape_like", "squeeze")
def _reshape(n: Builder) -> str:
    """Stock's knows only a list of special cases of MXNet's shape codes, -2 to -4."""
    return n.as_result(n.inputs[0])


@translates("_zeros", "_zeros_without_dtype", "_ones", "_full", "zeros_like", "ones_like")
def _filled(n: Builder) -> str:
    """Stock's turns a size of 0, which stands for the batch size in an RNN's state, into 1."""
    value = n.constant(n.get("value", "ones" in n.op), n.results[0].dtype)
    return n.make("Expand", value, n.result_shape())


@translates("broadcast_to")
def _broadcast_to(n: Builder) -> str:
    """Stock's does not read a size of 0 as "unchanged"."""
    return n.make("Expand", *n.inputs, n.result_shape())


@translates("slice")
def _slice(n: Builder) -> str:
    """Stock's refuses a negative step."""
    begin, end = np.atleast_1d(n.get("begin", [None])), np.atleast_1d(n.get("end", [None]))
    steps = [step or 1 for step in np.atleast_1d(n.get("step", [1] * len(begin)))]
    far = [_LARGEST if step > 0 else -_LARGEST for step in steps]
    starts = [-last if x is None else x for x, last in zip(begin, far, strict=True)]
    stops = [last if x is None else x for x, last in zip(end, far, strict=True)]
    return n.make("Slice", *n.inputs, *map(n.integers, (starts, stops, range(len(begin)), steps)))


@translates("SliceChannel")
def _split(n: Builder) -> list[str]:
    """Stock's gives no sizes, and ONNX Runtime then merges two different splits of one input."""
    axis, count, data = n.get("axis", 1), n.get("num_outputs"), n.operands[0]
    sizes = "" if data.growth[axis] else n.integers([data.shape[axis] // count] * count)
    parts = n.make_several(count, "Split", data.name, sizes, axis=axis)
    if n.get("squeeze_axis"):
        return [n.make("Squeeze", part, n.integers([axis])) for part in parts]
    return parts


@translates("transpose")
def _transpose(n: Builder) -> str:
    """Stock's fails on NumPy mode's way to leave the axes out."""
    rank = len(n.shape)
    axes = np.atleast_1d(n.get("axes", np.arange(rank)[::-1])) % rank
    return n.make("Transpose", *n.inputs, perm=axes.tolist())


@translates("_npi_concatenate")
def _concatenate(n: Builder) -> str:
    """Stock has none. Its `axis` is `Concat`'s `dim`, and None flattens the operands."""
    if n.attrs.get("axis") == "None":
        raise UnsupportedSetting("axis=None")
    return n.make("Concat", *n.inputs, axis=n.get("axis", 0))


@translates("SwapAxis")
def _swap_axes(n: Builder) -> str:
    """Stock's refuses a negative axis."""
    order, first, second = list(range(len(n.shape))), n.get("dim1", 0), n.get("dim2", 0)
    order[first], order[second] = order[second], order[first]
    return n.make("Transpose", *n.inputs, perm=order)


@translates("reverse", "SequenceReverse")
def _reverse(n: Builder) -> str:
    """Stock's reverses one axis only, and sequences only of three dimensions."""
    if n.get("use_sequence_length"):
        return n.make("ReverseSequence", n.inputs[0], n.cast(n.inputs[1], np.int64))
    axes = np.atleast_1d(n.get("axis", 0))
    starts, stops, steps = (n.integers([value] * len(axes)) for value in (-1, -_LARGEST, -1))
    return n.make("Slice", *n.inputs, starts, stops, n.integers(axes), steps)


@translates("SequenceLast")
def _sequence_last(n: Builder) -> str:
    """Stock has none."""
    data, axis = n.inputs[0], n.get("axis", 0)
    if not n.get("use_sequence_length"):
        return n.make("Gather", data, n.integers(-1), axis=axis)
    if axis == 0:
        data = n.make("Transpose", data, perm=[1, 0, *range(2, len(n.shape) + 1)])
    last = n.make("Sub", n.cast(n.inputs[1], np.int64), n.integers(1))
    return n.make("GatherND", data, n.unsqueeze(last, 1), batch_dims=1)


@translates("Embedding")
def _embedding(n: Builder) -> str:
    """MXNet clips an id to the table. In stock's translation, -1 reads the last row."""
    ids = _clipped(n, n.inputs[0], n.get("input_dim"))
    return n.make("Gather", n.inputs[1], ids)


@translates("one_hot")
def _one_hot(n: Builder) -> str:
    """A negative id selects nothing. In stock's translation it counts from the end."""
    ids, dtype = n.unsqueeze(n.cast(n.inputs[0], np.int64), -1), n.results[0].dtype
    is_on = n.make("Equal", ids, n.integers(np.arange(n.get("depth"))))
    values = n.constant(n.get("on_value", 1), dtype), n.constant(n.get("off_value", 0), dtype)
    return n.make("Where", is_on, *values)


@translates("sort")
def _sort(n: Builder) -> str:
    """Stock has none."""
    if n.attrs.get("axis") == "None":
        raise UnsupportedSetting("axis=None")
    axis, descends = n.get("axis", -1), int(not n.get("is_ascend", True))
    count = n.make("Gather", n.result_shape(), n.integers([axis]))
    return n.make_several(2, "TopK", *n.inputs, count, axis=axis, largest=descends)[0]


def _clipped(n: Builder, ids: str, count: int) -> str:
    return n.make("Clip", n.cast(ids, np.int64), n.integers(0), n.integers(count - 1))


@translates("pick")
def _pick(n: Builder) -> str:
    """Stock has none."""
    n.require("mode", "clip")
    data, axis = n.operands[0], n.get("axis", -1)
    ids = _clipped(n, n.inputs[1], data.shape[axis])
    if len(n.operands[1].shape) < len(data.shape):
        ids = n.unsqueeze(ids, axis)
    return n.as_result(n.make("GatherElements", data.name, ids, axis=axis))
