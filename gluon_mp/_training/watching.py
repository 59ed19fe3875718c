"""Tells `statistics` when a forward pass fetches a parameter, and when one is given a value."""

from collections.abc import Callable
from typing import Any

from mxnet import autograd
from mxnet.gluon import Parameter

from .._runtime.patches import Patches, install_once
from . import statistics


def watch_statistics() -> None:
    install_once(_install)


def _install(patches: Patches) -> None:
    patches.wrap(Parameter, "data", _data)
    patches.wrap(Parameter, "set_data", _set_data)


def _data(original: Callable[..., Any], param: Parameter, *args: Any, **kwargs: Any) -> Any:
    array = original(param, *args, **kwargs)
    if param.grad_req == "null" and autograd.is_training():
        statistics.before_use(param)
    return array


def _set_data(original: Callable[..., Any], param: Parameter, data: Any) -> None:
    statistics.forget(param)
    original(param, data)
