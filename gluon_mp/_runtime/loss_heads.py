"""Scales the gradients of SoftmaxOutput and its kin, which ignore the loss that they are part of.

Their gradient is multiplied by an array that holds the loss scale while the backward pass runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import mxnet as mx
from mxnet import nd

from .._mxnet.arrays import invoke, unrecorded
from .state import runtime


def set_factor(value: float) -> None:
    if value != runtime.head_factor:
        runtime.head_factor = value
        with unrecorded():
            for array in runtime.head_arrays.values():
                invoke("_full", [], array, shape=(1,), value=value)


@contextmanager
def scaled_by(value: float) -> Iterator[None]:
    """The factor holds in the scope, and after it until the next forward pass."""
    set_factor(value)
    runtime.scaled_scopes += 1
    try:
        yield
    finally:
        runtime.scaled_scopes -= 1


def scale_on(ctx: mx.Context) -> nd.NDArray:
    if not runtime.scaled_scopes:
        set_factor(1.0)
    if ctx not in runtime.head_arrays:
        runtime.head_arrays[ctx] = nd.full((1,), runtime.head_factor, ctx)
    return runtime.head_arrays[ctx].detach()


def with_scaled_gradient(x: nd.NDArray) -> nd.NDArray:
    """The eager twin of the graph pass `scale_loss_heads`."""
    finite = invoke("clip", [x], a_min=-3e38, a_max=3e38)
    zero = invoke("elemwise_sub", [finite, finite.detach()])
    carrier = invoke("broadcast_mul", [zero, scale_on(x.context)])
    return invoke("elemwise_add", [x.detach(), carrier])
