"""What an optimizer keeps for one weight, and how that follows the weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mxnet as mx
from mxnet import autograd, nd

from .._dtypes import FLOAT32, HALVES
from .._mxnet.arrays import dtype_of
from .._runtime.casts import convert
from .._runtime.half_parameters import copy_as


# Saved optimizer states are pickles that name this class, so it can neither move nor be renamed.
@dataclass(eq=False)
class State:
    """The float32 master of a 16-bit weight, or None, and the optimizer's single-precision state.

    It is no tuple, which `Updater` would rebuild without its names, and which could neither be told
    from a stock state nor gain a master when it is loaded beside a 16-bit weight.
    """

    master: nd.NDArray | None
    inner: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.master, self.inner))


class Update(NamedTuple):
    """One weight's share of a step."""

    key: Any
    weight: nd.NDArray
    grad: nd.NDArray
    state: State


def leaves_of(state: Any) -> list[Any]:
    """The arrays and numbers in an optimizer's state, in order."""
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return [leaf for part in state for leaf in leaves_of(part)]
    return [state]


def rebuilt(template: Any, leaves: Iterator[Any]) -> Any:
    """A state of the structure of `template`, with other leaves."""
    if isinstance(template, dict):
        return {key: rebuilt(part, leaves) for key, part in template.items()}
    if isinstance(template, list | tuple):
        parts = [rebuilt(part, leaves) for part in template]
        return getattr(template, "_make", type(template))(parts)
    return next(leaves)


def classic(x: nd.NDArray) -> nd.NDArray:
    """`x` as the kind of array that optimizers compute with, sharing its memory."""
    return x.as_nd_ndarray() if isinstance(x, mx.np.ndarray) else x


def widened(weight: nd.NDArray) -> nd.NDArray:
    """A float32 copy of a 16-bit weight; any other weight itself."""
    if dtype_of(weight) not in HALVES:
        return classic(weight)
    with autograd.pause():
        return copy_as(classic(weight), FLOAT32)


def settle(update: Update, needs_master: bool) -> None:
    """Checks an update, and fits its state to a weight that has been cast, moved or loaded."""
    index, weight, grad, state = update
    for name, array in (("gradient", grad), ("master", state.master)):
        if array is not None and array.shape != weight.shape:
            raise ValueError(
                f"weight {index!r} has shape {weight.shape}, but its {name} has {array.shape}; "
                "pass each weight its own gradient and state"
            )
    state.master, state.inner = _moved((state.master, state.inner), weight.context)
    if dtype_of(weight) not in HALVES:
        state.master = None
    elif needs_master and state.master is None:
        state.master = widened(weight)


def _moved(state: Any, ctx: mx.Context) -> Any:
    """`state` with each of its arrays on `ctx`."""
    if isinstance(state, nd.NDArray):
        return state.as_in_context(ctx)
    if type(state) in (tuple, list):
        return type(state)(_moved(part, ctx) for part in state)
    return state


def refresh_master(master: nd.NDArray, weight: nd.NDArray) -> None:
    """Takes over each element of `weight` that is no longer the rounded master."""
    wide = copy_as(weight, FLOAT32)
    expected = copy_as(copy_as(master, dtype_of(weight)), FLOAT32)
    if weight.stype == "default":
        nd.where(expected == wide, master, wide, out=master)
    elif master.indices.shape != wide.indices.shape:
        wide.copyto(master)
    elif wide.indices.size:
        rows = nd.where(expected.data == wide.data, master.data, wide.data)
        nd.sparse.row_sparse_array((rows, wide.indices), master.shape, master.ctx).copyto(master)


def round_into(weight: nd.NDArray, wide: nd.NDArray) -> None:
    if weight.stype == "default":
        convert(wide, dtype_of(weight), out=weight)
    else:
        copy_as(wide, dtype_of(weight)).copyto(weight)
