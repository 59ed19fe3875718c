"""Saves and loads a whole run as one file: the model, its Trainers and the caller's extras."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon, nd

from .._dtypes import FLOAT16, FLOAT32, HALVES
from .._mxnet.gluon.buffers import parameter_dtype
from .._mxnet.gluon.structure import assign, named_parameters, value_of
from .._native import loader
from .._native.packing import Packed
from .._runtime.launch.guard import weight_status
from . import archive, records, states
from .archive import File, Tensors
from .records import SavableStepper

_MODEL, _AVERAGE = "model.", "average."
Averages = dict[gluon.Parameter, nd.NDArray]


def save(
    path: File,
    model: Any,
    steppers: Sequence[SavableStepper],
    extras: Mapping[str, Any] | None,
    averages: Averages,
) -> None:
    try:
        extras = json.loads(json.dumps({**(extras or {})}, default=archive.plain))
    except (TypeError, ValueError) as error:
        raise TypeError(f"extras must be a dict that JSON can hold, but {error}") from error
    names = _names(model, steppers)
    tensors: Tensors = {}
    uninitialised = []
    for param, name in names.items():
        value = value_of(param)
        if value is None:
            uninitialised.append(name)
        else:
            tensors[name] = records.to_host(value)
    if uninitialised and not tensors:
        raise ValueError(
            f"{uninitialised[0]} and the other parameters have no values yet; "
            "initialise the model and run one batch through it before saving"
        )
    for param, average in averages.items():
        if param not in names:
            raise ValueError(f"the EMA averages {param.name}, which the model does not have")
        tensors[_AVERAGE + names[param]] = records.to_host(average)
    trainers = [
        records.capture(
            stepper, [names[p] for p in stepper.internals.params], f"trainer{at}.", tensors
        )
        for at, stepper in enumerate(steppers)
    ]
    record = {"uninitialised": uninitialised, "trainers": trainers, "extras": extras}
    record["guard"] = weight_status.record_of(names)
    archive.write(path, "checkpoint", record, tensors)


def load(
    path: File, model: Any, steppers: Sequence[SavableStepper], wants_averages: bool
) -> tuple[dict[str, Any], Averages]:
    """Returns the extras and, if asked, the moving averages that the file has."""
    names = _names(model, steppers)
    archive.head_of(path)
    with states.refusing(path):
        record, tensors = archive.read(path, "checkpoint")
        if steppers and len(steppers) != len(record["trainers"]):
            raise ValueError(
                f"it holds {len(record['trainers'])} trainers, and {len(steppers)} were given; "
                "give the same trainers in the same order, or none to load the weights alone"
            )
        # Format versions 1 and 2 may have no shape for a SymbolBlock's parameter.
        for entry in (entry for each in record["trainers"] for entry in each["parameters"]):
            if entry["shape"] is None and entry["name"] in tensors:
                entry["shape"] = tensors[entry["name"]].shape
        best = _best_values(record, tensors, names)
        values, averages = {}, {}
        for param, name in names.items():
            if name in best:
                states.check_shape(param, best[name].shape)
                _check_range(param, best[name])
                values[param] = records.to_device(best[name], parameter_dtype(param), mx.cpu())
                if wants_averages and (average := tensors.get(_AVERAGE + name)) is not None:
                    if average.shape != best[name].shape:
                        raise ValueError(f"its average of {name} has another shape than the weight")
                    averages[param] = records.to_device(average, FLOAT32, mx.cpu())
        commits = [
            states.prepare(stepper, _saved(stepper, entry, tensors, names, best))
            for stepper, entry in zip(steppers, record["trainers"], strict=False)
        ]
        extras, decisions = dict(record["extras"]), record.get("guard", {})
        weight_status.check_record(decisions)
    for commit in commits:
        commit()
    for param, value in values.items():
        assign(param, value)
    weight_status.restore(names, decisions)
    return extras, averages


def _check_range(param: gluon.Parameter, values: np.ndarray) -> None:
    if parameter_dtype(param) == FLOAT16:
        with np.errstate(over="ignore"):
            lost = np.isinf(values.astype(FLOAT16)) & np.isfinite(values)
        if lost.any():
            raise ValueError(
                f"its {param.name} holds {float(values[lost][0]):g}, which is too large for "
                "float16; load it into float32 or bfloat16 parameters"
            )


def parameters_of(model: Any) -> dict[gluon.Parameter, str]:
    """The parameters of a Block, or of a list or dict of them.

    Each maps to its attribute path, which, unlike Gluon's numbered names, is the same in every run.
    """
    if isinstance(model, Mapping):
        blocks = {f"{key}.": model[key] for key in sorted(model)}
    elif isinstance(model, list | tuple):
        blocks = {f"{at}.": block for at, block in enumerate(model)}
    else:
        blocks = {"": model}
    names: dict[gluon.Parameter, str] = {}
    for path, block in blocks.items():
        if not isinstance(block, gluon.Block):
            raise TypeError(
                f"model must be a Block, or a list or dict of Blocks, not {type(block).__name__}"
            )
        for name, param in named_parameters(block, _MODEL + path):
            names.setdefault(param, name)
    return names


def _names(model: Any, steppers: Sequence[SavableStepper]) -> dict[gluon.Parameter, str]:
    names = parameters_of(model)
    # A trainer may hold parameters from outside the model, such as a loss's temperature.
    for at, stepper in enumerate(steppers):
        params = [stepper.internals.params[index] for index in stepper.order]
        loose = [param for param in params if param not in names]
        names.update({param: f"trainer{at}.parameter{n}" for n, param in enumerate(loose)})
    return names


def _best_values(record: dict[str, Any], tensors: Tensors, names: dict[Any, str]) -> Tensors:
    """Each parameter's most precise value in the file: its master, or else its weight."""
    wanted = {name: param for param, name in names.items()}
    stored = {*tensors, *record["uninitialised"]}
    missing = [name for name in names.values() if name not in stored]
    extra = sorted(name for name in stored if name.startswith(_MODEL) and name not in wanted)
    if missing or extra:
        fault = f"it lacks {missing[0]}" if missing else f"the model has no {extra[0]}"
        raise ValueError(
            f"{fault} ({len(missing)} missing, {len(extra)} left over); "
            "build the model as it was built for the file, and give its trainers in the same order"
        )
    best = {name: tensors[name] for name in wanted if name in tensors}
    for trainer in record["trainers"]:
        for entry in trainer["parameters"]:
            if entry.get("master") and entry["name"] in best:
                name, master = entry["name"], records.loaded(entry["master"], entry, tensors)
                best[name] = _finest(tensors[name], master, parameter_dtype(wanted[name]))
    return best


def _finest(weight: np.ndarray, master: np.ndarray | Packed, dtype: str) -> np.ndarray:
    if not isinstance(master, Packed):
        # Use the weight where it is not the rounded master: the program set it after the last step.
        with np.errstate(over="ignore"):
            return np.where(master.astype(weight.dtype) == weight, master, weight.astype(FLOAT32))
    # If the dtype stays the same, load the weight as it is, and its packed master with the states.
    if weight.dtype.name == dtype or loader.absence():
        return weight
    return records.to_host(master.unpack(records.to_device(weight, weight.dtype, mx.cpu())))


def _saved(
    stepper: SavableStepper,
    record: dict[str, Any],
    tensors: Tensors,
    names: dict[Any, str],
    best: Tensors,
) -> records.Saved:
    params = stepper.internals.params
    indices = {names[param]: index for index, param in enumerate(params)}
    places = {}
    for position, entry in enumerate(record["parameters"]):
        if entry["name"] in indices:
            places[position] = indices[entry["name"]]
        elif "state" in entry:
            raise ValueError(
                f"its trainer updates {entry['name']}, and the one given does not; "
                "give trainers of the same parameters, in the same order"
            )
    saved = records.decode(record, tensors, places)
    for name, index in indices.items():
        param = params[index]
        dtype = parameter_dtype(param)
        is_finer = name in best and dtype in HALVES and best[name].dtype.name != dtype
        if is_finer and param.grad_req != "null":
            saved.masters[index] = best[name].astype(FLOAT32, copy=False)
            saved.shapes.setdefault(index, best[name].shape)
    return saved
