"""The Updaters of adopted Trainers and Modules, which keep their states in MXNet's layout."""

import pickle
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any, NamedTuple

import mxnet as mx
from mxnet import nd

from .._dtypes import FLOAT16, FLOAT32, HALVES
from .._mxnet.arrays import dtype_of
from .._mxnet.gluon.buffers import parameter_dtype, weights_of
from .._mxnet.optimizers import select_device
from .._mxnet.trainers import TrainerInternals
from .._runtime.scope import active_policy
from ..optimizer._mixin import with_masters
from ..optimizer._state import State, as_nd, map_leaves
from ..optimizer._stock_states import as_stock, from_stock, without_mixin
from ..optimizer._storage import float32_moments, float32_weight, set_storage

#: The `master` and `state_dtype` that `gluon-mp run` gives to adopted optimizers.
default_storage: dict[str, str] = {}
_MISSING = object()


def adopt_optimizer(optimizer: Any) -> Any:
    """Gives `optimizer` the mixin, and `default_storage` unless it has a storage of its own."""
    if with_masters(optimizer)._storage is None:
        set_storage(optimizer, **default_storage)
    return optimizer


def keep_masters(optimizer: Any) -> None:
    """Turns master weights on, unless the opt level asks for 16-bit weights without them."""
    policy = active_policy()
    if policy is None or policy.parameter_dtype == FLOAT32 or policy.master_weights:
        optimizer.multi_precision = True


class _Entry(NamedTuple):
    #: The value in `Updater.states` that `state` was made from. If the program has replaced that
    #: value, this entry is stale.
    stock: Any
    state: State
    #: `state.master` and `state.inner` when the entry was made. An update may replace them.
    master: Any
    inner: Any


class StockUpdater(mx.optimizer.Updater):
    """An Updater that calls our optimizers, but keeps and saves `states` in MXNet's layout.

    Programs read, write and replace the arrays in `states`. For each weight, this class also keeps
    a `State` that shares those arrays. Packed states have no MXNet layout, so for those `states`
    holds the `State` itself.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._entries: dict[Any, _Entry] = {}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__ = {"_entries": {}, **attributes}  # version 2 pickled no `_entries`

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        if not isinstance(index, list | tuple):
            index, grad, weight = [index], [grad], [weight]
        if index:
            select_device(self.optimizer, weight[0].context)
            names = [name.decode() if isinstance(name, bytes) else name for name in index]
            self.update(names, list(map(as_nd, weight)), list(map(as_nd, grad)))

    def update(self, indices: list[Any], weights: list[Any], grads: list[Any]) -> None:
        """Updates the weights in one call of the optimizer."""
        entries = list(map(self._entries.get, indices))
        stocks = map(self.states.get, indices, repeat(_MISSING))
        if not (all(entries) and all(map(is_, map(attrgetter("stock"), entries), stocks))):
            list(map(self.full_state, indices, weights))
            entries = list(map(self._entries.get, indices))
        states = list(map(attrgetter("state"), entries))
        self.optimizer.update_multi_precision(indices, weights, grads, states)
        for part in attrgetter("inner"), attrgetter("master"):
            is_replaced = map(is_not, map(part, entries), map(part, states))
            for index, state in compress(zip(indices, states, strict=True), is_replaced):
                self.set_state(index, state)

    def full_state(self, index: Any, weight: nd.NDArray) -> State:
        """A weight's `State`. It is created, or converted from MXNet's layout, if need be."""
        if index not in self.states:
            self.set_state(index, self.optimizer.create_state_multi_precision(index, weight))
        elif index not in self._entries or self._entries[index].stock is not self.states[index]:
            self.set_state(index, self._converted(index, weight))
        return self._entries[index].state

    def _converted(self, index: Any, weight: nd.NDArray) -> State:
        stock = self.states[index]
        if isinstance(stock, State):
            return stock
        if not self.states_synced.get(index):
            stock = self.sync_state_context(stock, weight.context)
        # Take the state of a user's own optimizer as it is, since we do not know its layout.
        if self.optimizer._traits is None and dtype_of(weight) not in HALVES:
            return State(None, stock)
        state = from_stock(self.optimizer, index, weight, stock)
        if state.master is None and index in self._entries:
            state.master = self._entries[index].master
        return state

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        plain = {index: self._for_file(index) for index in self.states}
        return pickle.dumps((plain, self._optimizer_for_file()) if dump_optimizer else plain)

    def _for_file(self, index: Any) -> Any:
        state = self.states[index]
        return float32_moments(state.inner) if isinstance(state, State) else state

    def _optimizer_for_file(self) -> Any:
        return without_mixin(self.optimizer)

    def set_states(self, states: bytes) -> None:
        super().set_states(states)
        self._entries.clear()
        adopt_optimizer(self.optimizer)

    def set_state(self, index: Any, state: State) -> None:
        stock = state if self.optimizer._storage else self._stock_layout(index, state)
        self.states[index], self.states_synced[index] = stock, True
        self._entries[index] = _Entry(stock, state, state.master, state.inner)

    def _stock_layout(self, index: Any, state: State) -> Any:
        return state.inner


class TrainerUpdater(StockUpdater):
    """An adopted Trainer's Updater. It saves the states that the program has without gluon_mp.

    So it leaves master weights out, unless the program itself uses float16 with `multi_precision`.
    """

    def __init__(self, internals: TrainerInternals) -> None:
        super().__init__(internals.optimizer)
        self._params = internals.params
        self._asked_for_masters = bool(internals.optimizer.multi_precision)

    def _optimizer_for_file(self) -> Any:
        optimizer = super()._optimizer_for_file()
        optimizer.multi_precision = self._asked_for_masters
        return optimizer

    def set_states(self, states: bytes) -> None:
        before = self.optimizer
        super().set_states(states)
        if self.optimizer is not before:
            self._asked_for_masters = bool(self.optimizer.multi_precision)
            keep_masters(self.optimizer)
            if before._storage is not None:
                set_storage(self.optimizer, **vars(before._storage))

    def _is_programs_float16(self, index: int) -> bool:
        """Whether the program itself made this weight float16, and not the opt level."""
        policy = active_policy()
        was_cast_by_us = policy is not None and policy.parameter_dtype == FLOAT16
        return parameter_dtype(self._params[index]) == FLOAT16 and not was_cast_by_us

    def _stock_layout(self, index: int, state: State) -> Any:
        has_master = self._asked_for_masters and self._is_programs_float16(index)
        return as_stock(self.optimizer, state) if has_master else state.inner

    def _for_file(self, index: int) -> Any:
        if not self._is_programs_float16(index):
            return super()._for_file(index)
        weight = weights_of(self._params[index])[0]
        state = self.full_state(index, weight)
        inner = float32_moments(state.inner)
        if self._asked_for_masters:
            return as_stock(self.optimizer, State(float32_weight(weight, state.master), inner))
        return map_leaves(lambda x: x.astype(FLOAT16) if isinstance(x, nd.NDArray) else x, inner)
