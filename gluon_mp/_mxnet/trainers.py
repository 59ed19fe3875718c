"""Wraps the private attributes of `gluon.Trainer`, so that no other module has to use them."""

from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter

# Import it from its own module, since a program may have set `gluon.Trainer = gluon_mp.Trainer`.
from mxnet.gluon.trainer import Trainer as StockTrainer

from .gluon.buffers import weights_of
from .gluon.structure import stored_as, value_of
from .optimizers import select_device


def is_horovod(thing: Any) -> bool:
    """Whether a trainer or an optimizer is of one of Horovod's classes."""
    return any(cls.__module__.startswith("horovod.") for cls in type(thing).__mro__)


def _keeps_stock_layout(updater: Any) -> bool:
    """Whether this is an adopted Trainer's Updater, whose `states` have MXNet's layout."""
    return hasattr(updater, "full_state")


def _state_in(updater: Any, index: int, param: Parameter, device: int) -> Any:
    if index in updater.states and _keeps_stock_layout(updater) and param._data is not None:
        return updater.full_state(index, weights_of(param)[device])
    return updater.states.get(index)


class TrainerInternals:
    """A trainer's parameters, optimizer states and kvstore."""

    def __init__(self, trainer: StockTrainer) -> None:
        self.trainer = trainer
        self.params: list[Parameter] = trainer._params
        self.contexts: list[mx.Context] = trainer._contexts
        asked = trainer._kvstore_params["kvstore"]
        name = asked if isinstance(asked, str) else getattr(asked, "type", "")
        #: The `kvstore` argument as a name, such as "device". It is empty for `kvstore=None`.
        self.store_type: str = name.strip().lower()
        self.is_horovods = is_horovod(trainer)
        self.is_distributed = (
            self.is_horovods or "dist" in self.store_type or self.store_type == "horovod"
        )

    @property
    def optimizer(self) -> Any:
        return self.trainer._optimizer

    @property
    def rescale(self) -> float:
        """The user's `rescale_grad`, before the division by the batch size and the loss scale."""
        return self.trainer._scale

    @property
    def updaters(self) -> list[mx.optimizer.Updater]:
        """The Updaters, which hold the optimizer states. There is one for each device."""
        return self.trainer._updaters

    def states_on(self, device: int) -> dict[int, Any]:
        """A device's optimizer states by parameter index."""
        updater = self.updaters[device]
        return {i: _state_in(updater, i, self.params[i], device) for i in list(updater.states)}

    def set_states(self, states: list[dict[int, Any]]) -> None:
        for updater, new in zip(self.updaters, states, strict=True):
            updater.states = dict(new)
            updater.states_synced = dict.fromkeys(new, True)
            if _keeps_stock_layout(updater):
                for index, state in new.items():
                    updater.set_state(index, state)

    def update_counts(self) -> dict[int, int]:
        """Each parameter's number of updates, by index: the highest count of any device."""
        counts: dict[int, int] = {}
        for device in self.optimizer._all_index_update_counts.values():
            counts.update({index: max(n, counts.get(index, 0)) for index, n in device.items()})
        return counts

    def set_update_counts(self, counts: dict[int, int]) -> None:
        numbers = {0, *(ctx.device_id for ctx in self.contexts)}
        self.optimizer._all_index_update_counts = {number: dict(counts) for number in numbers}
        self.optimizer._set_current_context(0)

    @property
    def totals(self) -> dict[int, dict[str, Any]]:
        """LBSGD's sums of gradients by parameter index, which it keeps outside its states."""
        return getattr(self.optimizer, "cumgrads", {})

    def update(self, device: int, indices: list[int], weights: list[Any], grads: list[Any]) -> None:
        """Updates these weights as the device's Updater would, but in one optimizer call."""
        optimizer, updater = self.optimizer, self.updaters[device]
        select_device(optimizer, self.contexts[device])
        if _keeps_stock_layout(updater):
            updater.optimizer = optimizer
            updater.update(indices, weights, grads)
            return
        states = updater.states
        for index, weight in zip(indices, weights, strict=True) if {*indices} - {*states} else ():
            if index not in states:
                states[index] = optimizer.create_state_multi_precision(index, weight)
                updater.states_synced[index] = True
        optimizer.update_multi_precision(indices, weights, grads, list(map(states.get, indices)))

    def load_pickle(self, path: Any) -> None:
        """Loads states as MXNet's `load_states` does, but without creating a kvstore."""
        content = Path(path).read_bytes()
        for updater in self.updaters:
            updater.set_states(content)
            updater.optimizer = self.updaters[0].optimizer
        self.trainer._optimizer = self.updaters[0].optimizer
        self.optimizer.param_dict = dict(enumerate(self.params))

    def has_own(self, method: str, base: type) -> bool:
        """Whether a subclass has replaced `base`'s `_allreduce_grads` or `_update`."""
        return getattr(type(self.trainer), method) is not getattr(base, method)

    def run_update(self) -> None:
        """Calls the trainer's `_update`, which a subclass may have overridden."""
        self.trainer._update(True)

    def run_reduction(self, extra: Parameter | None) -> None:
        """Calls the trainer's `_allreduce_grads`, on its parameters and on `extra` too."""
        trainer = self.trainer
        trainer._params = self.params if extra is None else [*self.params, extra]
        try:
            trainer._allreduce_grads()
        finally:
            trainer._params = self.params

    @property
    def reduced_params(self) -> list[Parameter]:
        """During `run_reduction`, the parameters to reduce, including its `extra`."""
        return self.trainer._params

    @property
    def stock_scaler(self) -> Any:
        """The scaler that `mxnet.contrib.amp.init_trainer` has given the trainer, or None."""
        return vars(self.trainer).get("_amp_loss_scaler")

    @property
    def store(self) -> Any:
        return self.trainer._kvstore

    @property
    def has_store(self) -> bool:
        """Whether the trainer has created its kvstore, or decided that it needs none."""
        return self.trainer._kv_initialized

    @property
    def has_private_store(self) -> bool:
        """Whether the trainer creates its own local kvstore, and has no sparse gradient."""
        is_named = isinstance(self.trainer._kvstore_params["kvstore"], str)
        return is_named and not (self.is_distributed or self.trainer._contains_sparse_grad)

    @property
    def on_store(self) -> bool:
        """Whether the kvstore runs the optimizer."""
        return bool(self.trainer._update_on_kvstore)

    @property
    def compression(self) -> dict[str, Any] | None:
        return self.trainer._compression_params

    @property
    def process_set(self) -> Any:
        """The set of ranks that a Horovod `DistributedTrainer` reduces over."""
        return self.trainer._process_set

    def why_on_store(self) -> str | None:
        """The setting that forces the optimizer to run on the kvstore, or None if none does."""
        trainer = self.trainer
        config = trainer._kvstore_params
        if config["update_on_kvstore"]:
            return "update_on_kvstore=True"
        if "async" in self.store_type:
            return f"kvstore={self.store_type!r}"
        if trainer._contains_sparse_weight:
            return "a parameter with stype='row_sparse'"
        if trainer._contains_sparse_grad and self.is_distributed:
            return "a sparse gradient on several machines"
        if self.on_store and self.is_distributed:
            return "a trainer that has sent its optimizer to the servers"
        if not self.on_store and getattr(config["kvstore"], "_updater", None) is not None:
            return "a kvstore that has been given an optimizer"
        return None

    def open_store(self, optimizer: Any, **changes: Any) -> None:
        """Creates the kvstore as MXNet does, but with `optimizer`, and with changed arguments."""
        trainer = self.trainer
        asked, own = trainer._kvstore_params, trainer._optimizer
        trainer._kvstore_params, trainer._optimizer = asked | changes, optimizer
        try:
            StockTrainer._init_kvstore(trainer)
        finally:
            trainer._kvstore_params, trainer._optimizer = asked, own
        if self.on_store and not self.is_distributed:
            self.store._set_updater(self.updaters[0])

    def update_on_store(self, indices: list[int]) -> None:
        """Has the kvstore sum these gradients, update, and give every device the weights."""
        for index in indices:
            param = self.params[index]
            self.store.pushpull(index, param.list_grad(), out=param.list_data(), priority=-index)

    def renew_store(self) -> None:
        self.trainer._kvstore = mx.kv.create(self.store_type)

    def open_keys(self) -> None:
        """Gives the kvstore the parameters that it does not have yet."""
        if self.trainer._params_to_init:
            self.trainer._init_params()

    def set_keys_open(self, are_open: bool) -> None:
        self.trainer._params_to_init = [] if are_open else list(self.params)

    def leave_store(self) -> None:
        """Moves the weights and optimizer states from a local kvstore back to the trainer."""
        trainer = self.trainer
        if not self.on_store:
            return
        for param in self.params:
            # Only the store has all the rows of a sparse weight.
            if param._stype != "default" and param._data is not None:
                value = stored_as(value_of(param), param._stype)
                for array in param._data:
                    value.copyto(array)
        updater = self.store._updater
        self.updaters[0].states = updater.states
        self.updaters[0].states_synced = updater.states_synced
        trainer._reset_kvstore()
        # Replace the user's kvstore object: its keys cannot be initialized again, and its
        # optimizer cannot be removed.
        if not isinstance(trainer._kvstore_params["kvstore"], str):
            trainer._kvstore_params["kvstore"] = mx.kv.create(self.store_type)


def state_of(param: Parameter) -> Any:
    """The first device's optimizer state for `param`, in the trainer last built with it."""
    trainer = param._trainer
    if trainer is None:
        return None
    index = trainer._param2idx.get(param.name)
    if index is None or trainer._params[index] is not param:
        index = trainer._params.index(param)
    return _state_in(trainer._updaters[0], index, param, 0)
