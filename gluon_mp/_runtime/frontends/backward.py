"""Wraps `MXAutogradBackwardEx`, the C function that `backward` and `autograd.grad` both call."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet import nd

from ..._mxnet.arrays import detached_from, new_handle, shape_of
from ..._mxnet.storage import have_one_short_shape
from ..._native import program
from .. import scope
from ..launch import gradient_routing, loss_heads

Original = Callable[..., Any]


class _Thread(threading.local):
    #: True inside `freeing_activations`.
    frees_activations = False
    #: Keeps alive the C arrays that `autograd.grad` reads its results from, after we return.
    results: Any = None


_thread = _Thread()


def around(original: Original, *args: Any) -> int:
    """Around `MXAutogradBackwardEx`."""
    scope.flush_trace()
    heads, gradients = args[1:3]
    if gradients:
        _require_sizes(heads, gradients)
    if observer := scope.thread.observer:
        observer.backward([detached_from(handle) for handle in heads])
    if loss_heads.auto_scaling:
        return int(loss_heads.auto_scaling(functools.partial(_run, original), *args))
    return _run(original, *args)


@contextmanager
def freeing_activations() -> Iterator[None]:
    """A scope in which retain_graph=True keeps MXNet's graph, and not the core's activations.

    Use it where a second backward pass is allowed but rare. That pass recomputes the activations.
    """
    before, _thread.frees_activations = _thread.frees_activations, True
    try:
        yield
    finally:
        _thread.frees_activations = before


def _require_sizes(heads: Any, gradients: Any) -> None:
    """MXNet does not check a head gradient's shape, and its kernels would read out of bounds."""
    for head, gradient in zip(heads, gradients, strict=False):
        if not gradient or have_one_short_shape(head, gradient):
            continue
        if math.prod(shape_of(gradient)) != math.prod(shape_of(head)):
            raise mx.MXNetError(
                f"a head gradient has shape {shape_of(gradient)}, but the array that it belongs to "
                f"has shape {shape_of(head)}"
            )


def _number(argument: Any) -> int:
    return int(getattr(argument, "value", argument) or 0)


def _run(original: Original, count: Any, heads: Any, gradients: Any, *args: Any) -> int:
    variable_count, variables, *flags, out_handles, out_stypes = args
    # Automatic loss scaling may repeat this pass, and recomputing could then read changed weights.
    frees = _thread.frees_activations and not loss_heads.auto_scaling
    if _number(flags[0]) and not frees and (core := program.core()):
        core.gmp_retain_graphs()

    if not gradient_routing.begin_backward():
        _check(original(count, heads, gradients, *args))
        return 0

    def run(wanted: Sequence[Any]) -> list[nd.NDArray]:
        handles = (ctypes.c_void_p * len(wanted))(*wanted)
        found, stypes = ctypes.POINTER(ctypes.c_void_p)(), ctypes.POINTER(ctypes.c_int)()
        outputs = ctypes.byref(found), ctypes.byref(stypes)
        _check(original(count, heads, gradients, len(wanted), handles, *flags, *outputs))
        wrap = nd.sparse._ndarray_cls
        return [wrap(ctypes.c_void_p(found[i]), stype=stypes[i]) for i in range(len(wanted))]

    wanted = [variables[i] for i in range(_number(variable_count))]
    starts, retains = heads[: _number(count)], bool(_number(flags[0]))
    if results := gradient_routing.around_backward(run, starts, wanted, retains):
        kinds = [nd.ndarray._STORAGE_TYPE_STR_TO_ID[x.stype] for x in results]
        _thread.results = (
            (ctypes.c_void_p * len(results))(*map(new_handle, results)),
            (ctypes.c_int * len(results))(*kinds),
        )
        for out, array in zip((out_handles, out_stypes), _thread.results, strict=True):
            ctypes.cast(out, ctypes.POINTER(ctypes.c_void_p))[0] = ctypes.addressof(array)
    return 0


def _check(status: int) -> None:
    if not status:
        return
    try:
        mx.base.check_call(status)
    except mx.MXNetError as error:
        causes = f"_backward_{program.OPERATOR} is non-differentiable", "higher order gradients"
        if not (scope.active_policy() and any(cause in str(error) for cause in causes)):
            raise
        raise mx.MXNetError(
            "16-bit layers have no second derivative. Run the forward pass that a gradient "
            "penalty differentiates inside `with amp.autocast(False)`, in a Block that is not "
            "hybridized."
        ) from error
