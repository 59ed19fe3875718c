"""A trainer's state as a JSON record with arrays in host memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd

from .._mxnet.buffers import classic
from .._runtime.casts import array, asnumpy
from .archive import Tensors
from .scalers import LossScaler, count, scaler_from_json, scaler_to_json
from .step import Stepper
from .tracking import numbers_of

# These describe the process that runs the optimizer, not the run.
NOT_SAVED = {
    "rescale_grad",
    "multi_precision",
    "aggregate_num",
    "allow_np_array",
    "lr_scheduler",
    "_gradient_factor",
}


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


def leaves_of(state: Any) -> list[Any]:
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return [leaf for part in state for leaf in leaves_of(part)]
    return [state]


def rebuilt(template: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(template, dict):
        return {key: rebuilt(part, leaves) for key, part in template.items()}
    if isinstance(template, list | tuple):
        parts = [rebuilt(part, leaves) for part in template]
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


def refuse_servers(stepper: Stepper) -> None:
    parts = stepper.parts
    if parts.on_store and parts.is_distributed:
        raise RuntimeError(
            "the optimizer's states are on the kvstore's servers, which cannot save or load them; "
            "train with update_on_kvstore=False, a synchronous kvstore and dense gradients"
        )


def capture(stepper: Stepper, names: list[str], prefix: str, tensors: Tensors) -> dict[str, Any]:
    """The trainer's record. Its arrays are added to `tensors`."""
    refuse_servers(stepper)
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
            leaves = enumerate(leaves_of(state.inner))
            entry["state"] = [stored(f"{key}.state{at}", leaf) for at, leaf in leaves]
        if total := parts.totals.get(index):
            entry["total"] = total["num_cums"], stored(f"{prefix}{index}.total", total["cum_grad"])
        entries.append(entry)
    scheduler = optimizer.lr_scheduler
    schedule = {"class": type(scheduler).__name__, "progress": stepper.schedule.progress(scheduler)}
    return {
        "optimizer": type(optimizer).__name__,
        "numbers": {k: v for k, v in numbers_of(optimizer).items() if k not in NOT_SAVED},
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
