"""Reads the private attributes of executors and Modules: their symbol, arrays and optimizer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import nd

#: The attribute of an executor that caches `outputs_with_head_gradients`.
HEADS = "_gluon_mp_heads"


class Bound(NamedTuple):
    array: nd.NDArray
    gradient: Any
    request: str


def symbol_of(executor: Any) -> mx.sym.Symbol:
    return executor._symbol


def arrays_of(executor: Any, wanted: list[str]) -> dict[str, Bound]:
    """The array, gradient and `grad_req` that an executor has for each of the named inputs."""
    symbol, requests = executor._symbol, executor._grad_req
    names = symbol.list_arguments()
    if not isinstance(requests, Mapping):
        listed = [requests] * len(names) if isinstance(requests, str) else requests
        requests = dict(zip(names, listed, strict=True))
    gradients = executor.grad_arrays or [None] * len(names)
    found = {
        name: Bound(array, gradient, "null" if gradient is None else requests.get(name, "null"))
        for name, array, gradient in zip(names, executor.arg_arrays, gradients, strict=True)
    }
    found |= {name: Bound(array, None, "null") for name, array in executor.aux_dict.items()}
    return {name: found[name] for name in wanted}


def is_monitored(executor: Any) -> bool:
    return executor._monitor_callback is not None


def spans_devices(executor: Any) -> bool:
    return bool(executor._group2ctx)


def feed(executor: Any, inputs: Mapping[str, Any]) -> None:
    """Writes the keyword arguments of `forward`, and refuses what stock does."""
    for name, array in inputs.items():
        if not isinstance(array, nd.NDArray | np.ndarray):
            raise ValueError(f"{name} must be an NDArray or a NumPy array, not {type(array)}")
        if name not in executor.arg_dict:
            raise TypeError(f"Unknown argument {name}")
        bound = executor.arg_dict[name]
        if bound.shape != array.shape:
            raise ValueError(f"{name} was bound with the shape {bound.shape}, not {array.shape}")
        bound[:] = array


def head_gradients(executor: Any, given: Any, count: int) -> list[Any]:
    """The `out_grads` of `backward` as a list. It has None where none was given."""
    if isinstance(given, Mapping):
        given = [given[name] for name in executor._symbol.list_outputs()]
    given = [given] if isinstance(given, nd.NDArray) else list(given or ())
    if not all(isinstance(gradient, nd.NDArray) for gradient in given):
        raise TypeError("inputs must be NDArray")
    return [*given, *[None] * count][:count]


def outputs_with_head_gradients(executor: Any) -> set[int]:
    """The positions of the outputs that `backward` needs a gradient for: all but loss heads."""
    if HEADS not in vars(executor):
        found = re.findall(r"^Variable:_head_grad_(\d+)$", executor.debug_str(), re.M)
        setattr(executor, HEADS, set(map(int, found)))
    return getattr(executor, HEADS)


def updater_of(module: Any) -> Any:
    return module._updater


def set_updater(module: Any, updater: Any) -> None:
    module._updater = updater


def weights_of(module: Any) -> list[nd.NDArray]:
    return [copies[0] for copies in module._exec_group.param_arrays]
