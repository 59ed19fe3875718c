"""A whole run in one file: the model, its trainers and the caller's extras."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon

from .._dtypes import FLOAT16, FLOAT32, HALVES
from .._mxnet.buffers import parameter_dtype
from .._mxnet.structure import assign, named_parameters, value_of
from . import archive, records, states
from .archive import File, Tensors
from .records import Learner

_MODEL = "model."


def save(
    path: File, model: Any, learners: Sequence[Learner], extras: Mapping[str, Any] | None
) -> None:
    try:
        extras = json.loads(json.dumps({**(extras or {})}, default=archive.plain))
    except (TypeError, ValueError) as error:
        raise TypeError(f"extras must be a dict that JSON can hold, but {error}") from error
    names = _names(model, learners)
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
    trainers = [
        records.capture(learner, [names[p] for p in learner.parts.params], f"trainer{at}.", tensors)
        for at, learner in enumerate(learners)
    ]
    record = {"uninitialised": uninitialised, "trainers": trainers, "extras": extras}
    archive.write(path, "checkpoint", record, tensors)


def load(path: File, model: Any, learners: Sequence[Learner]) -> dict[str, Any]:
    names = _names(model, learners)
    archive.head_of(path)
    with states.refusing(path):
        record, tensors = archive.read(path, "checkpoint")
        if learners and len(learners) != len(record["trainers"]):
            raise ValueError(
                f"it holds {len(record['trainers'])} trainers, and {len(learners)} were given; "
                "give the same trainers in the same order, or none to load the weights alone"
            )
        best = _best_values(record, tensors, names)
        values = {}
        for param, name in names.items():
            if name in best:
                states.check_shape(param, best[name].shape)
                _check_range(param, best[name])
                values[param] = records.to_device(best[name], parameter_dtype(param), mx.cpu())
        commits = [
            states.prepare(learner, _saved(learner, entry, tensors, names, best))
            for learner, entry in zip(learners, record["trainers"], strict=False)
        ]
        extras = dict(record["extras"])
    for commit in commits:
        commit()
    for param, value in values.items():
        assign(param, value)
    return extras


def _check_range(param: gluon.Parameter, values: np.ndarray) -> None:
    if parameter_dtype(param) == FLOAT16:
        with np.errstate(over="ignore"):
            lost = np.isinf(values.astype(FLOAT16)) & np.isfinite(values)
        if lost.any():
            raise ValueError(
                f"its {param.name} holds {float(values[lost][0]):g}, which is too large for "
                "float16; load it into float32 or bfloat16 parameters"
            )


def _names(model: Any, learners: Sequence[Learner]) -> dict[gluon.Parameter, str]:
    """A name for each parameter that owes nothing to Gluon's numbered prefixes."""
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
    # A trainer may hold parameters from outside the model, such as a loss's temperature.
    for at, learner in enumerate(learners):
        params = [learner.parts.params[index] for index in learner.order]
        loose = [param for param in params if param not in names]
        names.update({param: f"trainer{at}.parameter{n}" for n, param in enumerate(loose)})
    return names


def _best_values(record: dict[str, Any], tensors: Tensors, names: dict[Any, str]) -> Tensors:
    """Each parameter's value in the highest precision that the file has for it."""
    wanted = set(names.values())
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
                weight, master = tensors[entry["name"]], tensors[entry["master"]["tensor"]]
                # Where they differ, the weight was set after the last update.
                with np.errstate(over="ignore"):
                    current = master.astype(weight.dtype) == weight
                best[entry["name"]] = np.where(current, master, weight.astype(np.float32))
    return best


def _saved(
    learner: Learner, record: dict[str, Any], tensors: Tensors, names: dict[Any, str], best: Tensors
) -> records.Saved:
    params = learner.parts.params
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
        if name in best and param.grad_req != "null" and parameter_dtype(param) in HALVES:
            saved.masters[index] = best[name].astype(FLOAT32, copy=False)
            saved.shapes.setdefault(index, best[name].shape)
    return saved
