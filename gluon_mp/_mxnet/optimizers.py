"""Access to an MXNet optimizer's private update counts, learning rates and running values."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from operator import add, attrgetter, mul
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.optimizer import LARS, LBSGD, SGD, Nadam, Optimizer

# The attributes that each update changes on the optimizer itself, outside any weight's state.
_CARRIED = {
    LARS: ("cur_lr", "last_lr"),
    LBSGD: ("cumgrads", "num_update"),
    Nadam: ("m_schedule",),
}
_RATES = "_update_count", "_get_lr", "_get_lrs", "_get_wds"
_RATE_METHODS = attrgetter(*_RATES)
_PLAIN_RATES = _RATE_METHODS(Optimizer)


class _Notes(dict):
    def __reduce__(self) -> Any:
        return dict, ()


def notes_of(optimizer: Optimizer) -> dict[Any, Any]:
    """A dict on `optimizer` for our caches. Pickling the optimizer leaves its contents out."""
    notes = vars(optimizer).get("_gluon_mp_notes")
    if not isinstance(notes, _Notes):
        notes = optimizer._gluon_mp_notes = _Notes()
    return notes


def numbers_of(thing: Any) -> dict[str, Any]:
    """The attributes of an optimizer or a scheduler that are numbers, text or None."""
    found = getattr(thing, "__dict__", {})
    kinds = (int, float, str, np.number, type(None))
    return {name: value for name, value in found.items() if isinstance(value, kinds)}


def select_device(optimizer: Optimizer, device: mx.Context) -> None:
    """Makes the next updates count for `device`. MXNet keeps update counts by device number."""
    optimizer._set_current_context(device.device_id)


def updates_of(optimizer: Optimizer, index: Any) -> int:
    """How often the weight `index` has been updated on the device that `select_device` chose."""
    return optimizer._index_update_count.get(index, optimizer.begin_num_update)


def advance(
    optimizer: Optimizer, indices: Sequence[Any]
) -> tuple[list[float], list[float], list[int]]:
    """Increments each weight's update count. Returns learning rates, weight decays and counts."""
    counts, scheduler = optimizer._index_update_count, optimizer.lr_scheduler
    new = list(map(add, map(counts.get, indices, repeat(optimizer.begin_num_update)), repeat(1)))
    # MXNet asks the scheduler again for each weight, except in SGD and LARS. Its own schedulers
    # then give all weights one rate, unless a later weight has had more updates than the first.
    is_stocks = type(scheduler).__module__ == mx.lr_scheduler.__name__
    has_one_rate = scheduler is None or isinstance(optimizer, SGD | LARS)
    has_one_rate = has_one_rate or (is_stocks and max(new) <= max(new[0], optimizer.num_update))
    if has_one_rate and _has_plain_rates(optimizer) and len(set(indices)) == len(indices):
        counts.update(zip(indices, new, strict=True))
        optimizer.num_update = max(optimizer.num_update, *new)
        lr = optimizer.lr if scheduler is None else scheduler(optimizer.num_update)
        lrs = list(map(mul, repeat(lr), _multipliers(optimizer, "lr_mult", indices)))
        wds = map(mul, repeat(optimizer.wd), _multipliers(optimizer, "wd_mult", indices))
        return lrs, list(wds), new
    if has_one_rate:
        optimizer._update_count(indices)
        lrs = optimizer._get_lrs(indices)
    else:
        lrs = []
        for index in indices:
            optimizer._update_count(index)
            lrs.append(optimizer._get_lr(index))
    return lrs, optimizer._get_wds(indices), [counts[index] for index in indices]


def _has_plain_rates(optimizer: Optimizer) -> bool:
    """Whether it counts updates and finds each weight's rates with the base class's methods."""
    return _RATE_METHODS(type(optimizer)) == _PLAIN_RATES and vars(optimizer).keys().isdisjoint(
        _RATES
    )


def _multipliers(optimizer: Optimizer, name: str, indices: Sequence[Any]) -> Iterable[float]:
    """Each weight's "lr_mult" or "wd_mult": its Parameter's, or else the optimizer's for it."""
    params, table = list(map(optimizer.param_dict.get, indices)), getattr(optimizer, name)
    by_name = map(table.get, map(optimizer.idx2name.get, indices), repeat(1.0))
    return map(getattr, params, repeat(name), map(table.get, indices, by_name))


def _carried(optimizer: Optimizer) -> dict[str, Any]:
    """A copy of the attributes that each update changes on `optimizer` itself."""
    names = [name for cls in _CARRIED if isinstance(optimizer, cls) for name in _CARRIED[cls]]
    return {name: copy.copy(getattr(optimizer, name)) for name in names}


@dataclass
class _Round:
    """One step: the optimizer's attributes at its start, and the weights updated on each device."""

    start: dict[str, Any]
    updated: dict[mx.Context, set[Any]] = field(default_factory=dict)


def _rewind(optimizer: Optimizer, values: dict[str, Any]) -> None:
    vars(optimizer).update({name: copy.copy(value) for name, value in values.items()})


def _keep_replicas_equal(optimizer: Optimizer, indices: Sequence[Any], device: mx.Context) -> None:
    """Resets the optimizer's running attributes before each device's updates in a step.

    MXNet lets one device's updates change them for the next, so that replicas of a weight diverge.
    """
    notes = notes_of(optimizer)
    step = notes.get("round")
    if step is None or indices[0] in step.updated.get(device, ()):
        step = notes["round"] = _Round(_carried(optimizer))
    elif device not in step.updated:
        _rewind(optimizer, step.start)
    step.updated.setdefault(device, set()).update(indices)


def begin_call(
    optimizer: Optimizer, indices: Sequence[Any], device: mx.Context
) -> Callable[[], None]:
    """Prepares to split one update of a list of weights into several calls of the optimizer.

    Call the returned function before each of those. The result then equals that of a single call:
    SGD and LARS read the schedule once for all weights, and LARS corrects each weight's momentum
    for the same change of learning rate.
    """
    if isinstance(optimizer, tuple(_CARRIED)):
        _keep_replicas_equal(optimizer, indices, device)
    if isinstance(optimizer, SGD | LARS) and optimizer.lr_scheduler is not None:
        counts, start = optimizer._index_update_count, optimizer.begin_num_update
        latest = max(map(counts.get, indices, repeat(start)))
        optimizer.num_update = max(optimizer.num_update, latest + 1)
    return partial(_rewind, optimizer, _carried(optimizer) if isinstance(optimizer, LARS) else {})
