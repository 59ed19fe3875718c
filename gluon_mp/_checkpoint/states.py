"""Saves and loads a Trainer's states, also into a Trainer with other devices or dtypes."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon, nd

from .._arrays.casts import convert
from .._dtypes import FLOAT32, HALVES
from .._mxnet.gluon.buffers import parameter_dtype, shape_of
from .._mxnet.gluon.structure import storage_type, stored_as
from .._mxnet.optimizers import numbers_of
from .._native.packing import Packed
from ..optimizer._mixin import keeps_masters
from ..optimizer._state import State, leaves_of, rebuilt
from ..optimizer._stock_states import blank_state, split
from ..optimizer._storage import UNFITTED, fit_master, fit_moments, refuse_impossible
from . import archive, stock_pickles
from .archive import File, Tensors
from .records import (
    NOT_SAVED,
    SavableStepper,
    Saved,
    capture,
    count,
    decode,
    refuse_servers,
    to_device,
    to_host,
)


def _natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def order_of(params: list[gluon.Parameter], given: Any) -> list[int]:
    """Parameter indices in the order of `given`, or if it is None by name: dense9, dense10."""
    if given is None:
        return sorted(range(len(params)), key=lambda index: _natural(params[index].name))
    if isinstance(given, list | tuple):
        return list(range(len(params)))
    places = {key: index for index, key in enumerate(sorted(given.keys()))}
    return [places[key] for key in given]


def check_shape(param: gluon.Parameter, shape: tuple[int, ...]) -> None:
    own = shape_of(param)
    if own is not None and not (
        len(own) == len(shape) and all(n <= 0 or n == m for n, m in zip(own, shape, strict=True))
    ):
        raise ValueError(
            f"{param.name} has the shape {own} here and {shape} in the file; "
            "build the model as it was built for the file"
        )


def _normalized(name: str) -> str:
    return name.lower().replace("ccsgd", "sgd")


def _trial_optimizer(stepper: SavableStepper, saved: Saved) -> Any:
    """A copy of the optimizer with the saved settings, which decide what its states look like."""
    optimizer = stepper.internals.optimizer
    name = type(optimizer).__name__
    if saved.optimizer is not None and _normalized(saved.optimizer) != _normalized(name):
        raise ValueError(
            f"it holds states of {saved.optimizer}, and this trainer's optimizer is {name}; "
            "use the same optimizer, or load the weights alone"
        )
    own = numbers_of(optimizer).keys() - NOT_SAVED
    saved.numbers = {key: value for key, value in saved.numbers.items() if key in own}
    if saved.numbers.get("lr", 0) is None:
        del saved.numbers["lr"]
    for key, value in saved.numbers.items():
        present = getattr(optimizer, key)
        same_type = isinstance(value, str) == isinstance(present, str)
        if not _is_plain(value) or not (same_type or None in (value, present)):
            raise ValueError(f"its optimizer has {key}={value!r}; use an earlier copy")
    count("num_update", saved.numbers.get("num_update", 0), 0)
    trial = copy.copy(optimizer)
    vars(trial).update(saved.numbers, param_dict=optimizer.param_dict)
    return trial


def _blank_state(optimizer: Any, index: int, param: Any, weight: nd.NDArray) -> Any:
    dtype = parameter_dtype(param)
    weight = weight.astype(FLOAT32 if dtype in HALVES else dtype, copy=False)
    weight = stored_as(weight, storage_type(param))
    return blank_state(optimizer, index, weight)


def _filled(blank: Any, leaves: list[Any], name: str) -> Any:
    """A state like `blank` in nesting, dtypes and device, with the values of the saved `leaves`."""
    slots = leaves_of(blank)
    wanted, found = ([getattr(x, "shape", None) or None for x in xs] for xs in (slots, leaves))
    if wanted != found:
        raise ValueError(
            f"the state of {name} has parts of the shapes {found} in the file, and the optimizer "
            f"needs {wanted}; use the model and the optimizer that the file was written for"
        )
    filled = []
    for slot, leaf in zip(slots, leaves, strict=True):
        if isinstance(leaf, Packed):
            leaf = Packed(leaf.form, leaf.shape, leaf.words.copyto(mx.cpu(slot.context.device_id)))
        elif isinstance(slot, nd.NDArray):
            leaf = stored_as(to_device(leaf, slot.dtype, slot.context), slot.stype)
        filled.append(copy.copy(leaf) if isinstance(leaf, np.ndarray) else leaf)
    return rebuilt(blank, iter(filled))


def _state(trial: Any, saved: Saved, index: int, param: Any, ctx: mx.Context) -> State:
    shape, master, dtype = saved.shapes[index], saved.masters.get(index), parameter_dtype(param)
    wide = (
        to_device(master, FLOAT32, ctx) if isinstance(master, np.ndarray) else nd.zeros(shape, ctx)
    )
    inner = _blank_state(trial, index, param, wide)
    if index in saved.leaves:
        inner = _filled(inner, saved.leaves[index], param.name)
    # If the file has no master, or one in another format, the next update creates or converts it.
    state = State(None, inner, UNFITTED, saved.keys.get(index))
    if trial._storage is not None:
        refuse_impossible(trial._storage, wide)
    fit_moments(trial, state, shape)
    if dtype in HALVES and keeps_masters(trial):
        if isinstance(master, Packed):
            state.master = Packed(master.form, shape, master.words.copyto(ctx))
        elif master is not None:
            state.master = stored_as(wide, storage_type(param))
            if trial._storage is not None:
                fit_master(trial, state, convert(wide, dtype), needs_master=True)
    return state


def prepare(stepper: SavableStepper, saved: Saved) -> Callable[[], None]:
    """Validates `saved` and builds its arrays. Returns a function that puts them in the Trainer."""
    refuse_servers(stepper)
    internals = stepper.internals
    stepper.follow_policy()
    trial = _trial_optimizer(stepper, saved)
    counts = {index: count("an update count", n, 0) for index, n in saved.counts.items()}
    states: list[dict[int, Any]] = [{} for _ in internals.contexts]
    for index, shape in saved.shapes.items():
        param, master = internals.params[index], saved.masters.get(index)
        if master is not None:
            check_shape(param, master.shape)
        check_shape(param, shape)
        for device, ctx in enumerate(internals.contexts):
            states[device][index] = _state(trial, saved, index, param, ctx)
    totals = {}
    for index, (n, total) in saved.totals.items():
        if isinstance(total, np.ndarray):
            check_shape(internals.params[index], total.shape)
            total = to_device(total, FLOAT32, internals.contexts[0])
        totals[index] = {"num_cums": count("a count of gradients", n, 0), "cum_grad": total}

    resume = stepper.prepare_resume(saved.progress)

    def commit() -> None:
        internals.leave_store()
        for index, shape in saved.shapes.items():
            internals.params[index].shape = shape
        vars(internals.optimizer).update(saved.numbers)
        internals.set_states(states)
        internals.set_update_counts(counts)
        internals.totals.clear()
        internals.totals.update(totals)
        resume()

    return commit


@contextmanager
def refusing(path: File) -> Iterator[None]:
    """A scope that turns errors from reading a file into a ValueError that names the file."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (KeyError, IndexError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"cannot load {path}: its record is damaged ({error!r}); use an earlier copy"
        ) from error


def save_states(stepper: SavableStepper, path: File) -> None:
    tensors: Tensors = {}
    names = [param.name for param in stepper.internals.params]
    archive.write(path, "states", capture(stepper, names, "", tensors), tensors)


def load_states(stepper: SavableStepper, path: File) -> None:
    head = archive.head_of(path)
    with refusing(path):
        if archive.is_pickle(head):
            saved = _from_stock(stepper, *stock_pickles.read(path))
        else:
            record, tensors = archive.read(path, "states")
            names = [entry["name"] for entry in record["parameters"]]
            places = _pair(names, stepper)
            for position, index in places.items():
                # Format versions 1 and 2 may have no shape for a SymbolBlock's parameter.
                if (entry := record["parameters"][position])["shape"] is None:
                    entry["shape"] = shape_of(stepper.internals.params[index])
            saved = decode(record, tensors, places)
        commit = prepare(stepper, saved)
    commit()


def _pair(saved: list[str], stepper: SavableStepper) -> dict[int, int]:
    """Maps saved parameters to the Trainer's: by name, ignoring Gluon's counters, else by order."""
    own = [param.name for param in stepper.internals.params]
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
    stepper: SavableStepper, name: str | None, attributes: dict[str, Any], states: dict[int, Any]
) -> Saved:
    params = stepper.internals.params
    saved = Saved(name, {k: v for k, v in attributes.items() if _is_plain(v)}, {})
    for counts in attributes.get("_all_index_update_counts", {}).values():
        saved.counts.update({i: max(n, saved.counts.get(i, 0)) for i, n in counts.items()})
    scheduler = attributes.get("lr_scheduler")
    kind = scheduler.name if isinstance(scheduler, stock_pickles.Foreign) else "NoneType"
    saved.progress = {"schedule": {"class": kind, "progress": {}}}
    for index, total in attributes.get("cumgrads", {}).items():
        saved.totals[index] = total["num_cums"], to_host(total["cum_grad"])
    trial = _trial_optimizer(stepper, saved)
    for index, state in states.items():
        if not 0 <= index < len(params):
            raise ValueError(
                f"it holds a state for parameter number {index}, and this trainer has "
                f"{len(params)}; build the trainer from the same parameters"
            )
        blank = _blank_state(trial, index, params[index], nd.zeros((1, 1), mx.cpu()))
        state = split(trial, state, blank)
        master, inner = state
        if state.key is not None:
            saved.keys[index] = state.key
        leaves = [to_host(leaf) for leaf in leaves_of(inner)]
        arrays = [x for x in (to_host(master), *leaves) if isinstance(x, np.ndarray | Packed)]
        if arrays:
            shape = params[index].shape
            known = shape is not None and all(n > 0 for n in shape)
            saved.shapes[index], saved.leaves[index] = shape if known else arrays[0].shape, leaves
        if master is not None:
            saved.masters[index] = arrays[0]
    return saved


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str | None)


def take_over(stepper: SavableStepper) -> None:
    """Converts the states of a stock Trainer or local kvstore to ours, on each device."""
    internals = stepper.internals
    if internals.on_store and internals.is_distributed:
        return
    internals.leave_store()
    if states := internals.states_on(0):
        saved = _from_stock(stepper, None, vars(internals.optimizer), states)
        saved.progress = {"schedule": stepper.progress()["schedule"]}
        prepare(stepper, saved)()
