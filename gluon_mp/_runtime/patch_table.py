"""Installs and removes everything that gluon_mp changes in MXNet."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon import Block, HybridBlock, Parameter

from .._dtypes import FLOAT32, HALVES
from .._graph import marks
from .._mxnet import hooks, parameters
from .._mxnet.arrays import dtype_of, is_on_cpu
from .._mxnet.blocks import has_convolution
from .._native import loader, program
from .._policy.levels import active_policy
from .._training.watching import watch_statistics
from .._warnings import warn_once
from . import bfloat16_arrays, compiled, eager, edges, exporting, half_parameters, handoff, scopes
from .patches import Patches, install_once, is_installed, remove_all

Original = Callable[..., Any]


#: Blocks that need the hooks whether AMP is on or off, as one with 16-bit parameters does.
keepers: "weakref.WeakSet[Block]" = weakref.WeakSet()


def install() -> None:
    watch_statistics()
    install_once(_install)


def are_installed() -> bool:
    return is_installed(_install)


@contextmanager
def borrowed() -> Iterator[None]:
    """The hooks, for a scope that works with AMP off too."""
    were_installed = are_installed()
    install()
    try:
        yield
    finally:
        if not (were_installed or active_policy() or keepers):
            uninstall()


def uninstall() -> None:
    remove_all()
    parameters.forget_all()


def _install(patches: Patches) -> None:
    hooks.intercept_operators(patches, eager.concerns, eager.run)
    hooks.intercept_graphs(patches, _run_graph)
    hooks.after_recording(patches, handoff.end_pass)
    hooks.around_tensordot(patches, _in_fp32)
    half_parameters.install(patches)
    bfloat16_arrays.install(patches)
    patches.wrap(Block, "__call__", _call_block)
    patches.wrap(HybridBlock, "export", exporting.export_block)
    patches.wrap(Parameter, "data", _data)
    patches.wrap(Parameter, "set_data", _set_data)
    for owner, name in ((autograd, "backward"), (autograd, "grad"), (nd.NDArray, "backward")):
        patches.wrap(owner, name, _backward)
    patches.wrap(nd.NDArray, "reshape", _view)
    patches.wrap(nd.NDArray, "__getitem__", _view)
    patches.wrap(mx.np.ndarray, "__getitem__", _view)
    patches.wrap(autograd.Function, "__call__", _in_fp32)
    for name in ("cond", "foreach", "while_loop"):
        patches.wrap(nd.contrib, name, _in_fp32)


def release_memory() -> None:
    compiled.forget_all()
    handoff.end_pass()
    library = None if loader.absence() else program.core()
    if library:
        library.gmp_release_memory()


class _Progress(threading.local):
    ran_graph = False


_progress = _Progress()


def _run_graph(traced: hooks.Traced, arrays: Any) -> Any:
    _progress.ran_graph = True
    return compiled.run(traced, arrays)


def _call_block(original: Original, block: Block, *args: Any) -> Any:
    blocks = scopes.state.blocks
    if not blocks:
        _progress.ran_graph = False
        handoff.forget_unreachable()
    if isinstance(block, mx.gluon.loss.Loss):
        # A loss may give its labels the dtype of its predictions, as GluonCV's does.
        args = scopes.map_leaves(edges.edge(marks.FLOAT, next(edges.calls), FLOAT32), args)
    blocks.append(block)
    try:
        result = original(block, *args)
        if len(blocks) > 1:
            return result
        _check_layout_flag(block, args)
        return scopes.map_leaves(handoff.widened, result)
    finally:
        blocks.pop()
        if not blocks and not autograd.is_recording():
            handoff.end_pass()


def _check_layout_flag(block: Block, args: Any) -> None:
    policy = active_policy()
    if _progress.ran_graph or not (policy and policy.casts and policy.channels_last):
        return
    if any(isinstance(x, nd.NDArray) for x in args) and has_convolution(block):
        warn_once(
            "layout_optimization does nothing for a Block that is not hybridized. Call "
            "net.hybridize() before training."
        )


def _data(original: Original, param: Parameter, *args: Any, **kwargs: Any) -> Any:
    array = original(param, *args, **kwargs)
    parameters.track(param, program.core)
    return array


def _set_data(original: Original, param: Parameter, data: Any) -> None:
    handoff.forget_weight_casts()
    original(param, data)


def _backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except mx.MXNetError as error:
        if f"_backward_{program.OPERATOR} is non-differentiable" not in str(error):
            raise
        raise mx.MXNetError(
            "16-bit layers have no second derivative. Run the forward pass that a gradient "
            "penalty differentiates inside `with amp.autocast(False)`, on float32 parameters."
        ) from error
    finally:
        handoff.end_pass()  # a step may follow, within the same recording


def _view(original: Original, x: nd.NDArray, *args: Any, **kwargs: Any) -> Any:
    """Views bypass the operator hook, and their backward kernels are stock's."""
    dtype = dtype_of(x) if autograd.is_recording() else FLOAT32
    if dtype not in HALVES or not is_on_cpu(x) or not handoff.wants_gradient(x):
        return original(x, *args, **kwargs)
    return handoff.cast(original(handoff.cast(x, FLOAT32), *args, **kwargs), dtype)


def _in_fp32(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Runs code that the operator table cannot see into, as a hybridized graph would."""
    if not scopes.is_inside():
        return original(*args, **kwargs)
    args, kwargs = scopes.map_leaves(handoff.widened, (args, kwargs))
    with scopes.autocast(False):
        return scopes.map_leaves(handoff.widened, original(*args, **kwargs))
