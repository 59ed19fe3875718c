"""Saves and restores all that a trainer has learnt, whatever the devices and the precision."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon, nd

from .._arrays import array, asnumpy
from .._dtypes import FLOAT32, HALVES
from .._mxnet.gradients import classic, parameter_dtype
from .._mxnet.structure import storage_type
from ..optimizer._state import State
from . import archive, stock_states
from .archive import File, Tensors
from .scalers import LossScaler, count, resume_scaler, scaler_from_json, scaler_to_json
from .step import Stepper
from .tracking import numbers_of

# These describe the process that runs the optimizer, not the run.
_NOT_SAVED = {"rescale_grad", "multi_precision", "aggregate_num", "allow_np_array", "lr_scheduler"}
# Stock puts the master last in these optimizers' states, and first in all others'.
_MASTER_LAST = (mx.optimizer.SGD, mx.optimizer.LARS, mx.optimizer.NAG)


@dataclass
class Saved:
    """A trainer's state in host memory, by the indices of the trainer that will take it."""

    optimizer: str | None
    numbers: dict[str, Any]
    counts: dict[int, int]
    #: The arrays and numbers in each optimizer state, in order.
    leaves: dict[int, list[Any]] = field(default_factory=dict)
    masters: dict[int, np.ndarray] = field(default_factory=dict)
    #: LBSGD's count and sum of gradients.
    totals: dict[int, tuple[int, Any]] = field(default_factory=dict)
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    schedule: dict[str, Any] | None = None
    scaler: LossScaler | None = None
    skipped_steps: int = 0


def _natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def order_of(params: list[gluon.Parameter], given: Any) -> list[int]:
    """Indices in the user's order or, if that is unknown, with dense9 before dense10."""
    if given is None:
        return sorted(range(len(params)), key=lambda index: _natural(params[index].name))
    if isinstance(given, list | tuple):
        return list(range(len(params)))
    places = {key: index for index, key in enumerate(sorted(given.keys()))}
    return [places[key] for key in given]


def _leaves(state: Any) -> list[Any]:
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return [leaf for part in state for leaf in _leaves(part)]
    return [state]


def _rebuilt(template: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(template, dict):
        return {key: _rebuilt(part, leaves) for key, part in template.items()}
    if isinstance(template, list | tuple):
        parts = [_rebuilt(part, leaves) for part in template]
        return getattr(template, "_make", type(template))(parts)
    return next(leaves)


def to_host(value: Any) -> Any:
    if not isinstance(value, nd.NDArray):
        return value
    (value,) = classic([value])
    return asnumpy(value if value.stype == "default" else value.tostype("default"))


def to_device(values: np.ndarray, dtype: Any, ctx: mx.Context) -> nd.NDArray:
    result = array(values, dtype, ctx)
    return result if values.ndim else result.reshape(())


def _refuse_servers(stepper: Stepper) -> None:
    parts = stepper.parts
    if parts.on_store and parts.is_distributed:
        raise RuntimeError(
            "the optimizer's states are on the kvstore's servers, which cannot save or load them; "
            "train with update_on_kvstore=False, a synchronous kvstore and dense gradients"
        )


def capture(stepper: Stepper, names: list[str], prefix: str, tensors: Tensors) -> dict[str, Any]:
    """The trainer's record. Its arrays are added to `tensors`."""
    _refuse_servers(stepper)
    parts = stepper.parts
    optimizer, counts = parts.optimizer, parts.update_counts()

    def stored(key: str, value: Any) -> Any:
        value = to_host(value)
        if isinstance(value, np.ndarray):
            tensors[key] = np.asarray(value, order="C")
            return {"tensor": key}
        if not isinstance(value, int | float | str | np.number | None):
            raise TypeError(
                f"{type(optimizer).__name__} keeps a {type(value).__name__} in its state, which "
                "cannot be saved; use arrays and numbers, in tuples, lists and dicts"
            )
        return value

    entries = []
    for index in stepper.order:
        entry = {"name": names[index], "shape": parts.params[index].shape}
        if index in counts:
            entry["updates"] = counts[index]
        state = next((states[index] for states in parts.states if index in states), None)
        if state is not None:
            key = f"{prefix}{index}"
            entry["master"] = stored(f"{key}.master", state.master)
            leaves = enumerate(_leaves(state.inner))
            entry["state"] = [stored(f"{key}.state{at}", leaf) for at, leaf in leaves]
        if total := parts.totals.get(index):
            entry["total"] = total["num_cums"], stored(f"{prefix}{index}.total", total["cum_grad"])
        entries.append(entry)
    scheduler = optimizer.lr_scheduler
    schedule = {"class": type(scheduler).__name__, "progress": stepper.schedule.progress(scheduler)}
    return {
        "optimizer": type(optimizer).__name__,
        "numbers": {k: v for k, v in numbers_of(optimizer).items() if k not in _NOT_SAVED},
        "schedule": schedule,
        "scaler": scaler_to_json(stepper.scaler),
        "skipped_steps": stepper.skipped_steps,
        "parameters": entries,
    }


def decode(record: dict[str, Any], tensors: Tensors, places: dict[int, int]) -> Saved:
    """`places` maps positions among the record's parameters to a trainer's indices."""

    def loaded(value: Any) -> Any:
        return tensors[value["tensor"]] if isinstance(value, dict) else value

    saved = Saved(record["optimizer"], dict(record["numbers"]), {})
    saved.schedule = {**record["schedule"], "progress": dict(record["schedule"]["progress"])}
    saved.scaler = scaler_from_json(record["scaler"])
    saved.skipped_steps = count("skipped_steps", record["skipped_steps"], 0)
    for position, index in places.items():
        entry = record["parameters"][position]
        if "updates" in entry:
            saved.counts[index] = entry["updates"]
        if "total" in entry:
            saved.totals[index] = entry["total"][0], loaded(entry["total"][1])
        if "state" in entry:
            saved.shapes[index] = tuple(entry["shape"])
            saved.leaves[index] = [loaded(leaf) for leaf in entry["state"]]
            if entry["master"] is not None:
                saved.masters[index] = loaded(entry["master"])
    return saved


def check_shape(param: gluon.Parameter, shape: tuple[int, ...]) -> None:
    own = param.shape
    if own is not None and not (
        len(own) == len(shape) and all(n <= 0 or n == m for n, m in zip(own, shape, strict=True))
    ):
        raise ValueError(
            f"{param.name} has the shape {own} here and {shape} in the file; "
            "build the model as it was built for the file"
        )


def _kind(name: str) -> str:
    return name.lower().replace("ccsgd", "sgd")


def _trial_optimizer(stepper: Stepper, saved: Saved) -> Any:
    """A copy of the optimizer with the saved settings, which decide what its states look like."""
    optimizer = stepper.parts.optimizer
    name = type(optimizer).__name__
    if saved.optimizer is not None and _kind(saved.optimizer) != _kind(name):
        raise ValueError(
            f"it holds states of {saved.optimizer}, and this trainer's optimizer is {name}; "
            "use the same optimizer, or load the weights alone"
        )
    own = numbers_of(optimizer).keys() - _NOT_SAVED
    saved.numbers = {key: value for key, value in saved.numbers.items() if key in own}
    if saved.numbers.get("lr", 0) is None:
        del saved.numbers["lr"]
    count("num_update", saved.numbers.get("num_update", 0), 0)
    trial = copy.copy(optimizer)
    vars(trial).update(saved.numbers, param_dict=optimizer.param_dict)
    return trial


def _blank_state(optimizer: Any, index: int, param: Any, shape: Any, ctx: mx.Context) -> Any:
    dtype = parameter_dtype(param)
    dtype = FLOAT32 if dtype in HALVES else dtype
    weight = nd.zeros(shape, ctx, dtype, stype=storage_type(param))
    return optimizer.create_state_multi_precision(index, weight).inner


def _filled(blank: Any, leaves: list[Any], name: str) -> Any:
    slots = _leaves(blank)
    wanted, found = ([getattr(x, "shape", None) or None for x in xs] for xs in (slots, leaves))
    if wanted != found:
        raise ValueError(
            f"the state of {name} has parts of the shapes {found} in the file, and the optimizer "
            f"needs {wanted}; use the model and the optimizer that the file was written for"
        )
    filled = []
    for slot, leaf in zip(slots, leaves, strict=True):
        if isinstance(slot, nd.NDArray):
            leaf = to_device(leaf, slot.dtype, slot.context)
            leaf = leaf if slot.stype == "default" else leaf.tostype(slot.stype)
        filled.append(copy.copy(leaf) if isinstance(leaf, np.ndarray) else leaf)
    return _rebuilt(blank, iter(filled))


def prepare(stepper: Stepper, saved: Saved) -> Callable[[], None]:
    """Checks `saved` and builds its arrays. Only the function that it returns changes anything."""
    _refuse_servers(stepper)
    parts = stepper.parts
    stepper.follow_policy()
    trial = _trial_optimizer(stepper, saved)
    counts = {index: count("an update count", n, 0) for index, n in saved.counts.items()}
    states: list[dict[int, Any]] = [{} for _ in parts.contexts]
    for index, shape in saved.shapes.items():
        param, master = parts.params[index], saved.masters.get(index)
        check_shape(param, shape if master is None else master.shape)
        check_shape(param, shape)
        keeps_master = trial.multi_precision and parameter_dtype(param) in HALVES
        for device, ctx in enumerate(parts.contexts):
            inner = _blank_state(trial, index, param, shape, ctx)
            if index in saved.leaves:
                inner = _filled(inner, saved.leaves[index], param.name)
            # The optimizer makes a missing master from the weight, at the next update.
            wide = to_device(master, FLOAT32, ctx) if keeps_master and master is not None else None
            states[device][index] = State(wide, inner)
    totals = {}
    for index, (n, total) in saved.totals.items():
        if isinstance(total, np.ndarray):
            check_shape(parts.params[index], total.shape)
            total = to_device(total, FLOAT32, parts.contexts[0])
        totals[index] = {"num_cums": count("a count of gradients", n, 0), "cum_grad": total}

    def commit() -> None:
        parts.leave_store()
        for index, shape in saved.shapes.items():
            parts.params[index].shape = shape
        vars(parts.optimizer).update(saved.numbers)
        parts.set_states(states)
        parts.set_update_counts(counts)
        parts.totals.clear()
        parts.totals.update(totals)
        scheduler, schedule = parts.optimizer.lr_scheduler, saved.schedule or {}
        same = schedule.get("class") == type(scheduler).__name__
        stepper.schedule.resume(scheduler, schedule["progress"] if same else {})
        if saved.scaler is not None:
            stepper.skipped_steps = saved.skipped_steps
            resume_scaler(stepper.scaler, saved.scaler)
            # For an `amp.init` that is still to come.
            resume_scaler(stepper.default_scaler("dynamic"), saved.scaler)

    return commit


@contextmanager
def refusing(path: File) -> Iterator[None]:
    """Names the file in whatever is found wrong with it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (KeyError, IndexError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"cannot load {path}: its record is damaged ({error!r}); use an earlier copy"
        ) from error


def save_states(stepper: Stepper, path: File) -> None:
    tensors: Tensors = {}
    names = [param.name for param in stepper.parts.params]
    archive.write(path, "states", capture(stepper, names, "", tensors), tensors)


def load_states(stepper: Stepper, path: File) -> None:
    head = archive.head_of(path)
    with refusing(path):
        if archive.is_pickle(head):
            saved = _from_stock(stepper, *stock_states.read(path))
        else:
            record, tensors = archive.read(path, "states")
            names = [entry["name"] for entry in record["parameters"]]
            saved = decode(record, tensors, _pair(names, stepper))
        commit = prepare(stepper, saved)
    commit()


def _pair(saved: list[str], stepper: Stepper) -> dict[int, int]:
    """Pairs parameters by name, apart from Gluon's counters, or failing that by their order."""
    own = [param.name for param in stepper.parts.params]
    if len(saved) != len(own):
        raise ValueError(
            f"it holds states for {len(saved)} parameters, and this trainer has {len(own)}; "
            "build the trainer from the same parameters"
        )
    theirs = sorted(range(len(saved)), key=lambda at: _natural(saved[at]))
    ours = sorted(stepper.order, key=lambda index: _natural(own[index]))
    pairs = dict(zip(theirs, ours, strict=True))
    if all(_natural(saved[a])[::2] == _natural(own[b])[::2] for a, b in pairs.items()):
        return pairs
    return dict(enumerate(stepper.order))


def _from_stock(
    stepper: Stepper, name: str | None, attributes: dict[str, Any], states: dict[int, Any]
) -> Saved:
    params = stepper.parts.params
    saved = Saved(name, {k: v for k, v in attributes.items() if _is_plain(v)}, {})
    for counts in attributes.get("_all_index_update_counts", {}).values():
        saved.counts.update({i: max(n, saved.counts.get(i, 0)) for i, n in counts.items()})
    for index, total in attributes.get("cumgrads", {}).items():
        saved.totals[index] = total["num_cums"], to_host(total["cum_grad"])
    trial = _trial_optimizer(stepper, saved)
    for index, state in states.items():
        if not 0 <= index < len(params):
            raise ValueError(
                f"it holds a state for parameter number {index}, and this trainer has "
                f"{len(params)}; build the trainer from the same parameters"
            )
        if isinstance(state, State):
            master, inner = state
        else:
            master, inner = None, state
            blank = _blank_state(trial, index, params[index], (1, 1), mx.cpu())
            is_pair = isinstance(state, tuple) and len(state) == 2
            if is_pair and len(_leaves(state)) == len(_leaves(blank)) + 1:
                master, inner = state[::-1] if isinstance(trial, _MASTER_LAST) else state
        leaves = [to_host(leaf) for leaf in _leaves(inner)]
        arrays = [x for x in (to_host(master), *leaves) if isinstance(x, np.ndarray)]
        if arrays:
            shape = params[index].shape
            known = shape is not None and all(n > 0 for n in shape)
            saved.shapes[index], saved.leaves[index] = shape if known else arrays[0].shape, leaves
        if master is not None:
            saved.masters[index] = arrays[0]
    return saved


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str | None)


def take_over(stepper: Stepper) -> None:
    """Converts the states that a stock trainer or a local kvstore has built up so far."""
    parts = stepper.parts
    if parts.on_store and parts.is_distributed:
        return
    parts.leave_store()
    if parts.states[0]:
        optimizer = parts.optimizer
        saved = _from_stock(stepper, None, vars(optimizer), parts.states[0])
        scheduler = optimizer.lr_scheduler
        progress = stepper.schedule.progress(scheduler)
        saved.schedule = {"class": type(scheduler).__name__, "progress": progress}
        prepare(stepper, saved)()
