"""Scales the gradients of SoftmaxOutput and its kin, which ignore the loss that they are part of.

Their gradient is multiplied by an array that holds the loss scale while the backward pass runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import mxnet as mx
from mxnet import autograd, nd

from .._mxnet.arrays import invoke

_arrays: dict[mx.Context, nd.NDArray] = {}
_factor = 1.0
_open_scopes = 0


def set_factor(value: float) -> None:
    global _factor
    if value != _factor:
        _factor = value
        with autograd.pause():
            for array in _arrays.values():
                invoke("_full", [], array, shape=(1,), value=value)


def factor() -> float:
    return _factor


@contextmanager
def scaled_by(value: float) -> Iterator[None]:
    """The factor holds in the scope, and after it until the next forward pass."""
    global _open_scopes
    set_factor(value)
    _open_scopes += 1
    try:
        yield
    finally:
        _open_scopes -= 1


def scale_on(ctx: mx.Context) -> nd.NDArray:
    if not _open_scopes:
        set_factor(1.0)
    if ctx not in _arrays:
        _arrays[ctx] = nd.full((1,), _factor, ctx)
    return _arrays[ctx].detach()


def with_scaled_gradient(x: nd.NDArray) -> nd.NDArray:
    """The eager twin of the graph pass `scale_loss_heads`."""
    finite = invoke("clip", [x], a_min=-3e38, a_max=3e38)
    zero = invoke("elemwise_sub", [finite, finite.detach()])
    carrier = invoke("broadcast_mul", [zero, scale_on(x.context)])
    return invoke("elemwise_add", [x.detach(), carrier])
