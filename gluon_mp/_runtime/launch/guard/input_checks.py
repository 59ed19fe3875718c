"""Looks at a launch's inputs, to tell whether the guard can and should analyse the model now."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import autograd, nd

from ...._arrays.casts import asnumpy
from ...._arrays.nesting import arrays_in
from ...._dtypes import FLOATS
from ...._mxnet.arrays import dtype_of, first_rows, is_on_cpu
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


@functools.lru_cache(64)
def _sample_of(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """For each axis that may hold the channels, the flat indices of some rows and channels."""
    shape, found = shape if len(shape) > 1 else (math.prod(shape), 1), []
    for axis in {1, len(shape) - 1}:
        channels, inner = shape[axis], math.prod(shape[axis + 1 :])
        count = math.prod(shape) // channels
        # Use odd steps, so that the sample does not stay in one column of an image.
        rows = np.arange(0, count, count // _ROWS | 1)[:, None]
        columns = np.arange(0, channels, channels // _COLUMNS | 1)
        found.append((rows // inner * channels + columns) * inner + rows % inner)
    return tuple(found)


def _values_of(x: nd.NDArray) -> np.ndarray:
    """The leading rows of `x`. On a CPU they are read in place, which starts no OpenMP threads."""
    if not (is_on_cpu(x) and dtype_of(x) in FLOATS):
        return asnumpy(first_rows(x, _VALUES))
    values = host_view(x)
    return values[: max(1, _VALUES * len(values) // values.size)] if values.ndim else values


def extremes(x: nd.NDArray) -> np.ndarray:
    """Returns the largest magnitude in a sample of `x`, and the largest |mean| / std of a channel.

    Both are clamped to at least 2, so that changes among harmless small values are not drift.
    """
    values, found = _values_of(x), np.full(2, 2.0)
    with np.errstate(all="ignore"):
        for indices in _sample_of(values.shape):
            sample = values.take(indices).astype(np.float64)
            mean = sample.sum(0) / len(sample)
            variance = np.square(sample - mean).sum(0) / len(sample)
            offsets = mean / np.sqrt(variance) if len(sample) >= _FEWEST_ROWS else sample[:0]
            for i, sizes in enumerate((np.abs(sample), np.abs(offsets))):
                found[i] = sizes.max(initial=found[i], where=np.isfinite(sizes))
    return found


def have_drifted(data: Sequence[nd.NDArray], seen: dict[int, np.ndarray]) -> bool:
    """Whether the `extremes` of any input are far above those in `seen`.

    `seen` maps an input's position to its extremes so far. New and drifted inputs are stored in it.
    """
    found = dict(enumerate(map(extremes, model_inputs(data))))
    if all((now <= _GROWTH * seen.setdefault(i, now)).all() for i, now in found.items()):
        return False
    seen.update({i: np.maximum(now, seen.get(i, now)) for i, now in found.items()})
    return True
