"""Looks at a launch's inputs, to tell whether the guard can and should analyse the model now."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mxnet import autograd, nd

from ...._arrays.casts import asnumpy
from ...._arrays.nesting import arrays_in
from ...._dtypes import FLOATS
from ...._mxnet.arrays import address_to_read, dtype_of, first_rows, is_on_cpu
from ...._mxnet.gluon.buffers import host_view
from ...._mxnet.gluon.sync_norms import block_spans_devices
from ... import scope
from ...lazy import pending

#: An input has drifted if its magnitude, or its mean in standard deviations, grows by this factor.
_GROWTH = 8
#: The drift check copies about `_VALUES` values of an input, and reads this many rows and columns.
_VALUES, _ROWS, _COLUMNS = 2**16, 32, 256
#: A column's standard deviation is estimated only from at least this many rows.
_FEWEST_ROWS = 4
#: A channel whose mean^2 / variance is above this is constant: float32 has no smaller differences.
_CONSTANT = 2.0**46
#: The models that have trained with a SyncBatchNorm over several devices.
_synchronised: "weakref.WeakSet[Any]" = weakref.WeakSet()


def can_wait_for(
    has_sync_norm: bool, training: bool, data: Sequence[nd.NDArray], model: Any
) -> bool:
    """Whether the guard can block until a graph's inputs are computed, without a deadlock.

    An input that comes from a SyncBatchNorm is ready only after every device has called that layer,
    and this same thread may launch the other devices' work later. `has_sync_norm` says whether the
    graph of `model` itself has such a layer.
    """
    running = scope.thread.blocks
    owner = running[0] if running else model
    if training and (has_sync_norm or (running and block_spans_devices(owner))):
        _synchronised.add(owner)
    if not (_synchronised and (training or autograd.is_recording())):
        return True
    arguments = set(map(id, arrays_in(scope.thread.model_inputs) if running else data))
    return set(_synchronised) == {owner} and arguments.issuperset(map(id, data))


def model_inputs(data: Sequence[nd.NDArray]) -> list[nd.NDArray]:
    """Returns the outermost Block's dense arguments, or, outside a Block, the graph's own `data`.

    The arguments are preferred because an eager graph's inputs may be hidden activations.
    """
    # Skip deferred arguments: reading one would flush the trace that is being flushed now.
    arguments = [x for x in arrays_in(scope.thread.model_inputs) if id(x) not in pending]
    return [x for x in arguments or data if x.stype == "default" and x.size]


def is_real(data: Sequence[nd.NDArray]) -> bool:
    """False for a warm-up call, in which each input is filled with a constant such as 0 or 1."""
    inputs = model_inputs(data)
    if scope.thread.has_safe_layers or not inputs:
        return True
    if all(x.size == 1 for x in inputs):
        return any(asnumpy(x).item() not in (0, 1) for x in inputs)
    return any((values != values.flat[0]).any() for values in map(asnumpy, inputs))


class _Sample(NamedTuple):
    #: Flat indices, in one run for each sampled channel. The channels may be on either of two axes.
    indices: np.ndarray
    #: Where each run starts, and its length. A run that is too short for a deviation has NaN.
    starts: np.ndarray
    lengths: np.ndarray


@functools.lru_cache(64)
def _sample_of(shape: tuple[int, ...]) -> _Sample:
    shape, runs = shape if len(shape) > 1 else (math.prod(shape), 1), []
    for axis in {1, len(shape) - 1}:
        channels, inner = shape[axis], math.prod(shape[axis + 1 :])
        count = math.prod(shape) // channels
        # Use odd steps, so that the sample does not stay in one column of an image.
        rows = np.arange(0, count, count // _ROWS | 1)
        columns = np.arange(0, channels, channels // _COLUMNS | 1)[:, None]
        runs.append((rows // inner * channels + columns) * inner + rows % inner)
    lengths = np.concatenate([np.full(*each.shape) for each in runs])
    usable = np.where(lengths >= _FEWEST_ROWS, lengths, np.nan)
    return _Sample(np.concatenate(runs, None), np.cumsum(lengths) - lengths, usable)


def _values_of(x: nd.NDArray) -> np.ndarray:
    """The leading rows of `x`. On a CPU they are read in place, which starts no OpenMP threads."""
    if not (is_on_cpu(x) and dtype_of(x) in FLOATS):
        return asnumpy(first_rows(x, _VALUES))
    values = host_view(x, address_to_read)
    return values[: max(1, _VALUES * len(values) // values.size)] if values.ndim else values


def extremes(x: nd.NDArray) -> tuple[float, float]:
    """Returns the largest magnitude in a sample of `x`, and the largest |mean| / std of a channel.

    Both are clamped to at least 2, so that changes among harmless small values are not drift. This
    runs beside small models' calls, so it makes as few calls of NumPy as it can.
    """
    values = _values_of(x)
    indices, starts, lengths = _sample_of(values.shape)
    with np.errstate(all="ignore"):
        squares = np.square(sample := values.take(indices).astype(np.float64))
        offsets = np.square(np.add.reduceat(sample, starts)) / lengths
        offsets /= np.add.reduceat(squares, starts) - offsets
    largest = np.fmax.reduce(squares, initial=4)
    if largest == math.inf:
        largest = squares.max(initial=4, where=squares < math.inf)
    return math.sqrt(largest), math.sqrt(offsets.max(initial=4, where=offsets < _CONSTANT))


def have_drifted(data: Sequence[nd.NDArray], seen: dict[int, tuple[float, ...]]) -> bool:
    """Whether the `extremes` of any input are far above those in `seen`.

    `seen` maps an input's position to its extremes so far. New and drifted inputs are stored in it.
    """
    found = dict(enumerate(map(extremes, model_inputs(data))))
    pairs = [
        pair for i, now in found.items() for pair in zip(now, seen.setdefault(i, now), strict=True)
    ]
    if all(now <= _GROWTH * before for now, before in pairs):
        return False
    seen.update({i: tuple(map(max, now, seen[i])) for i, now in found.items()})
    return True
