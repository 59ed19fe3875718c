"""Runs a list of weight updates as one fused step of the native core."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

from mxnet import Context, nd

from .._mxnet.gluon.shortcuts import device_key
from .._mxnet.optimizers import advance, begin_call, notes_of
from .._native.fused_step import MAX_STATES, FusedStep, Row, connected
from .._native.packing import Form
from ._state import Update, leaves_of
from ._storage import fit_state, next_key

_PADDING = (0,) * MAX_STATES
#: A row without arrays, which the core rejects.
_UNFIT = (0, 0, 0, *_PADDING, 0, 0)


def _row(optimizer: Any, update: Update) -> Row:
    _, weight, grad, state = update
    master, inner, storage = state.master, state.inner, optimizer._storage
    arrays = inner if isinstance(inner, tuple | list) else (inner,)
    try:
        states = [array.handle.value for array in arrays if array is not None]
    except AttributeError:
        return _UNFIT
    if len(states) > MAX_STATES or (state.storage is not storage and state.storage != storage):
        return _UNFIT
    forms = key = 0
    if storage is not None:
        parts = (master, *(array for array in arrays if array is not None))
        codes = [getattr(part, "form", Form.FLOAT32) for part in parts]
        if storage.master == "stochastic":
            codes[0] = Form.STOCHASTIC
        forms, key = int.from_bytes(bytes(codes), "little"), next_key(optimizer, update)
    address: Any = 0 if master is None else master.handle.value
    return (
        weight.handle.value,
        grad.handle.value,
        address,
        *states,
        *_PADDING[len(states) :],
        forms,
        key,
    )


def update_fused(
    optimizer: Any, kernel: str | None, updates: list[Update], needs_master: bool
) -> list[Update]:
    """Applies the updates that `kernel` can take in one engine call, and returns the others.

    Before any weight is written, those others are validated and their states are fitted to their
    weights, so that a bad argument changes nothing.
    """
    if kernel is None or (library := connected()) is None:
        for update in updates:
            fit_state(optimizer, update, needs_master)
        return updates
    # The core refuses a state that lacks a master or is on another device. Mend it, and retry once.
    for is_last_try in False, True:
        rows = [_row(optimizer, update) for update in updates]
        step = FusedStep(library, kernel, rows)
        unfit = step.drop_unfit(optimizer, needs_master)
        if is_last_try or not unfit:
            break
        for at in unfit:
            fit_state(optimizer, updates[at], needs_master)
    left = set(unfit)
    taken = [at for at in range(len(updates)) if at not in left]
    if taken:
        _push(optimizer, step, [updates[at].name for at in taken])
        if optimizer._storage is not None:
            for at in taken:
                updates[at].state.key = rows[at][-1]
        elif not unfit:
            _remember(optimizer, step, updates)
    return [updates[at] for at in unfit]


def _push(optimizer: Any, step: FusedStep, indices: Sequence[Any]) -> None:
    lrs, wds, counts = advance(optimizer, indices)
    own = optimizer._per_tensor_settings(indices, counts)
    step.push(optimizer, {"lr": lrs, "wd": wds, "count": counts, **own})


class _Earlier(NamedTuple):
    """A step that the kernel has taken whole. It keeps no weight or gradient alive."""

    step: FusedStep
    device: Context
    #: The arrays in the states.
    arrays: list[nd.NDArray]
    identity: list[Any]


def _identity(weights: Any, grads: Any, states: Any, arrays: Any) -> list[Any]:
    """The objects that a step's rows were made from. `map` runs no Python for each of them."""
    handles = map(attrgetter("handle"), chain(weights, grads, arrays))
    return [*handles, *chain.from_iterable(map(attrgetter("master", "inner", "storage"), states))]


def _remember(optimizer: Any, step: FusedStep, updates: list[Update]) -> None:
    names, weights, grads, states = zip(*updates, strict=True)
    if not any(isinstance(state.inner, list) for state in states):  # a list can change in place
        arrays = [x for state in states for x in leaves_of([*state]) if x is not None]
        identity = _identity(weights, grads, states, arrays)
        earlier = _Earlier(step, weights[0].context, arrays, identity)
        notes_of(optimizer)["fused", names[0], device_key(weights[0])] = earlier


def repeat_fused(
    optimizer: Any, indices: Any, weights: Any, grads: Any, states: Any, needs_master: bool
) -> bool:
    """Applies updates of the very same arrays as an earlier call's. False if they are others."""
    try:
        earlier = notes_of(optimizer)["fused", indices[0], device_key(weights[0])]
        identity = _identity(weights, grads, states, earlier.arrays)
    except (AttributeError, LookupError, TypeError):
        return False
    is_same = len(identity) == len(earlier.identity) and len(indices) == len(weights) == len(grads)
    if not (is_same and all(map(is_, identity, earlier.identity))):
        return False
    if optimizer._storage or not earlier.step.fits(optimizer, needs_master):
        return False
    begin_call(optimizer, indices, earlier.device)
    _push(optimizer, earlier.step, indices)
    return True
