"""Takes over states that a stock optimizer made, as `Updater.set_states` may hand them to us."""

from typing import Any
from weakref import WeakKeyDictionary

import mxnet as mx
from mxnet import nd

from .._mxnet.arrays import dtype_of
from ._state import State, widened

_MASTER_LAST = (mx.optimizer.SGD, mx.optimizer.LARS, mx.optimizer.NAG)

# The caller goes on holding the stock state, so the State that shares its arrays is kept here.
_adopted: WeakKeyDictionary[Any, dict[Any, tuple[Any, State]]] = WeakKeyDictionary()


def _layout(state: Any) -> Any:
    if isinstance(state, nd.NDArray):
        return f"{dtype_of(state)}{list(state.shape)}"
    if isinstance(state, tuple | list):
        return tuple(_layout(part) for part in state)
    return None if state is None else type(state).__name__


def as_stock(optimizer: Any, state: State) -> Any:
    """`state` in the layout that the stock `update_multi_precision` of `optimizer` takes."""
    if state.master is None:
        return state.inner
    pair = (state.master, state.inner)
    return pair[::-1] if isinstance(optimizer, _MASTER_LAST) else pair


def from_stock(optimizer: Any, index: Any, weight: nd.NDArray, stock: Any) -> State:
    wide = widened(weight)
    inner = optimizer.create_state_multi_precision(index, wide).inner
    if _layout(stock) == _layout(inner):
        return State(None, stock)
    if _layout(stock) == _layout(as_stock(optimizer, State(wide, inner))):
        return State(*(stock[::-1] if isinstance(optimizer, _MASTER_LAST) else stock))
    raise ValueError(
        f"{type(optimizer).__name__} needs the state {_layout(inner)} for weight {index!r}, but "
        f"was given {_layout(stock)}; make states with create_state_multi_precision, and load "
        "only those of the same optimizer and model"
    )


def adopt(optimizer: Any, index: Any, weight: nd.NDArray, stock: Any) -> State:
    """The State for a stock one, whose arrays go on being updated in place."""
    known, key = _adopted.setdefault(optimizer, {}), (index, weight.context)
    if key not in known or known[key][0] is not stock:
        known[key] = (stock, from_stock(optimizer, index, weight, stock))
    return known[key][1]
