"""Converts a Trainer's state to and from a JSON record and a dict of NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Protocol

import mxnet as mx
import numpy as np
from mxnet import nd

from .._arrays.casts import array, asnumpy
from .._mxnet.arrays import is_on_cpu
from .._mxnet.gluon.buffers import classic, host_view, shape_of
from .._mxnet.optimizers import numbers_of
from .._mxnet.trainers import TrainerInternals
from .._native.packing import Form, Packed
from ..optimizer._state import leaves_of
from .archive import Tensors

# The optimizer attributes that checkpoints leave out, because the resuming program sets its own.
NOT_SAVED = {
    "rescale_grad",
    "multi_precision",
    "aggregate_num",
    "_stock_aggregate_num",
    "allow_np_array",
    "lr_scheduler",
    "_gradient_factor",
}


class SavableStepper(Protocol):
    """The part of `_training`'s `Stepper` that saving and loading use."""

    internals: TrainerInternals
    #: Parameter indices in the order in which the user gave them.
    order: list[int]

    def follow_policy(self) -> None:
        """Gives the optimizer the masters that the opt level asks for."""

    def progress(self) -> dict[str, Any]:
        """The schedule, the loss scaler and the counters, as JSON can hold them."""

    def prepare_resume(self, progress: dict[str, Any]) -> Callable[[], None]:
        """Validates a result of `progress`, and returns a function that restores it."""


@dataclass
class Saved:
    """A Trainer's state as read from a file, keyed by the loading Trainer's parameter indices."""

    optimizer: str | None
    numbers: dict[str, Any]
    counts: dict[int, int]
    #: The arrays and numbers in each optimizer state, in order.
    leaves: dict[int, list[Any]] = field(default_factory=dict)
    masters: dict[int, np.ndarray | Packed] = field(default_factory=dict)
    #: Each state's seed for stochastic rounding.
    keys: dict[int, int] = field(default_factory=dict)
    #: LBSGD's count and sum of gradients.
    totals: dict[int, tuple[int, Any]] = field(default_factory=dict)
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    #: The scheduler, loss scaler and skip counter, as `SavableStepper.progress` returned them.
    progress: dict[str, Any] = field(default_factory=dict)


def count(name: str, value: Any, low: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        raise ValueError(f"{name} must be a whole number of at least {low}, not {value!r}")
    return int(value)


def to_host(value: Any) -> Any:
    """An NDArray as a NumPy array, which may share its memory. Anything else as it is."""
    if not isinstance(value, nd.NDArray):
        return value
    (value,) = classic([value])
    dense = value if value.stype == "default" else value.tostype("default")
    return host_view(dense) if is_on_cpu(dense) and dense.size else asnumpy(dense)


def to_device(values: np.ndarray, dtype: Any, ctx: mx.Context) -> nd.NDArray:
    result = array(values, dtype, ctx)
    return result if values.ndim else result.reshape(())


def refuse_servers(stepper: SavableStepper) -> None:
    internals = stepper.internals
    if internals.on_store and internals.is_distributed:
        raise RuntimeError(
            "the optimizer's states are on the kvstore's servers, which cannot save or load them; "
            "train with update_on_kvstore=False, a synchronous kvstore and dense gradients"
        )


def capture(
    stepper: SavableStepper, names: list[str], prefix: str, tensors: Tensors
) -> dict[str, Any]:
    """Returns the JSON record of a Trainer's state, and adds its arrays to `tensors`."""
    refuse_servers(stepper)
    internals = stepper.internals
    optimizer, counts = internals.optimizer, internals.update_counts()

    def stored(key: str, value: Any) -> Any:
        if isinstance(value, Packed):
            return stored(key, value.words) | {"form": value.form.name.lower()}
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

    entries, by_device = (
        [],
        [internals.states_on(device) for device in range(len(internals.updaters))],
    )
    for index in stepper.order:
        entry = {"name": names[index], "shape": shape_of(internals.params[index])}
        if index in counts:
            entry["updates"] = counts[index]
        state = next((states[index] for states in by_device if index in states), None)
        if state is not None:
            key = f"{prefix}{index}"
            entry["master"] = stored(f"{key}.master", state.master)
            leaves = enumerate(leaves_of(state.inner))
            entry["state"] = [stored(f"{key}.state{at}", leaf) for at, leaf in leaves]
            if state.key is not None:
                entry["key"] = state.key
        if total := internals.totals.get(index):
            entry["total"] = total["num_cums"], stored(f"{prefix}{index}.total", total["cum_grad"])
        entries.append(entry)
    return {
        "optimizer": type(optimizer).__name__,
        "numbers": {k: v for k, v in numbers_of(optimizer).items() if k not in NOT_SAVED},
        **stepper.progress(),
        "parameters": entries,
    }


def loaded(value: Any, entry: dict[str, Any], tensors: Tensors) -> Any:
    """Turns `value`, from a parameter's entry in the record, back into an array or a number."""
    if not isinstance(value, dict):
        return value
    values = tensors[value["tensor"]]
    if "form" not in value:
        return values
    return packed(Form[value["form"].upper()], tuple(entry["shape"]), values)


def packed(form: Form, shape: tuple[int, ...], words: np.ndarray) -> Packed:
    if not form or words.dtype != np.int32 or words.shape != (form.words(shape),):
        raise ValueError(f"a state in the form {form.name} has the wrong size; use an earlier copy")
    return Packed(form, shape, to_device(words, "int32", mx.cpu()))


def decode(record: dict[str, Any], tensors: Tensors, places: dict[int, int]) -> Saved:
    """Reads a record. `places` maps its parameters' positions to the loading Trainer's indices."""
    saved = Saved(record["optimizer"], dict(record["numbers"]), {})
    saved.progress = {key: record[key] for key in ("schedule", "scaler", "skipped_steps")}
    for position, index in places.items():
        entry = record["parameters"][position]
        if "updates" in entry:
            saved.counts[index] = entry["updates"]
        if "total" in entry:
            saved.totals[index] = entry["total"][0], loaded(entry["total"][1], entry, tensors)
        if "state" in entry:
            saved.shapes[index] = tuple(entry["shape"])
            saved.leaves[index] = [loaded(leaf, entry, tensors) for leaf in entry["state"]]
            if entry["master"] is not None:
                saved.masters[index] = loaded(entry["master"], entry, tensors)
            if "key" in entry:
                saved.keys[index] = count("a key", entry["key"], 0) % 2**64
    return saved
