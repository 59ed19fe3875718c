"""`gluon.Trainer`'s private parts, behind names that the rest of the package can rely on."""

import copy
from typing import Any

import mxnet as mx
from mxnet import gluon, nd

from .._mxnet.buffers import weights_of
from . import stores


class Parts:
    """A trainer's parameters, optimizer states and kvstore."""

    def __init__(self, trainer: gluon.Trainer) -> None:
        self.trainer = trainer
        self.params: list[gluon.Parameter] = trainer._params
        self.contexts: list[mx.Context] = trainer._contexts
        self._horovod = stores.is_horovod(trainer)
        self._first_key = 0
        self._votes: gluon.Parameter | None = None
        if self._horovod or self.kind == "horovod":
            if len(self.contexts) > 1:
                raise ValueError(
                    f"Horovod takes one device a process, but the parameters are on "
                    f"{self.contexts}; start a process for each"
                )
            if reason := self._needs_store():
                raise ValueError(f"Horovod cannot update on a kvstore, as {reason} needs")

    @property
    def optimizer(self) -> Any:
        return self.trainer._optimizer

    @property
    def rescale(self) -> float:
        """The factor for gradients, before the batch size and the loss scale."""
        return self.trainer._scale

    @property
    def states(self) -> list[dict[int, Any]]:
        """For each device, the optimizer's state by parameter index."""
        return [updater.states for updater in self.trainer._updaters]

    def set_states(self, states: list[dict[int, Any]]) -> None:
        for updater, new in zip(self.trainer._updaters, states, strict=True):
            updater.states = new
            updater.states_synced = dict.fromkeys(new, True)

    def update_counts(self) -> dict[int, int]:
        """Updates so far by parameter index. MXNet keeps them by device number."""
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
        optimizer, updater = self.optimizer, self.trainer._updaters[device]
        optimizer._set_current_context(self.contexts[device].device_id)
        states = updater.states
        for index, weight in zip(indices, weights, strict=True):
            if index not in states:
                states[index] = optimizer.create_state_multi_precision(index, weight)
                updater.states_synced[index] = True
        optimizer.update_multi_precision(indices, weights, grads, [states[i] for i in indices])

    @property
    def kind(self) -> str:
        return stores.kind_of(self.trainer._kvstore_params["kvstore"])

    @property
    def is_distributed(self) -> bool:
        return self._horovod or "dist" in self.kind or self.kind == "horovod"

    @property
    def reduces(self) -> bool:
        """Whether gradients are summed, by a kvstore or by a subclass."""
        trainer = self.trainer
        own = type(trainer)._allreduce_grads is not Base._allreduce_grads
        return own or trainer._kvstore is not None

    @property
    def on_store(self) -> bool:
        return bool(self.trainer._update_on_kvstore)

    def _needs_store(self) -> str | None:
        trainer = self.trainer
        config = trainer._kvstore_params
        if config["update_on_kvstore"]:
            return "update_on_kvstore=True"
        if "async" in self.kind:
            return f"kvstore={self.kind!r}"
        if trainer._contains_sparse_weight:
            return "a parameter with stype='row_sparse'"
        if trainer._contains_sparse_grad and self.is_distributed:
            return "a sparse gradient on several machines"
        if self.on_store and self.is_distributed:
            return "a trainer that has sent its optimizer to the servers"
        if not self.on_store and stores.has_optimizer(config["kvstore"]):
            return "a kvstore that has been given an optimizer"
        return None

    def refuse_store_updates(self, because: str) -> None:
        if reason := self._needs_store():
            raise ValueError(
                f"{reason} makes the kvstore update the weights, before the gradients can be "
                f"checked for overflow, which {because} needs. Use dense parameters and a "
                "synchronous kvstore with update_on_kvstore=False, or train in plain float32."
            )
        if self.trainer._compression_params:
            raise ValueError(
                f"compression_params={self.trainer._compression_params} would hide overflows and "
                f"keep them in its residual, and {because} needs to see them. Leave it out."
            )

    def leave_store(self) -> None:
        """Forgets a local store's copy of the weights. The optimizer's states are kept."""
        trainer = self.trainer
        if self.on_store:
            updater = trainer._kvstore._updater
            trainer._updaters[0].states = updater.states
            trainer._updaters[0].states_synced = updater.states_synced
            trainer._reset_kvstore()
            # A store's keys cannot be opened twice, nor its optimizer taken away.
            if not isinstance(trainer._kvstore_params["kvstore"], str):
                trainer._kvstore_params["kvstore"] = mx.kv.create(self.kind)

    def connect(self, locally: bool) -> None:
        """Makes the kvstore, once. Unless `locally`, it may be the one that updates."""
        trainer = self.trainer
        if not trainer._kv_initialized:
            self._create_store(locally)
        if trainer._params_to_init:
            trainer._init_params()

    def _create_store(self, locally: bool) -> None:
        trainer = self.trainer
        asked, optimizer = trainer._kvstore_params, self.optimizer
        config = dict(asked)
        if self.kind == "horovod":
            config["kvstore"] = stores.HorovodStore()
        # States on a server can be neither saved nor loaded, so workers update where they can.
        if locally or (self.is_distributed and not self._needs_store()):
            config["update_on_kvstore"] = False
        elif self.is_distributed:
            trainer._optimizer = _for_servers(optimizer)
        trainer._kvstore_params = config
        try:
            gluon.Trainer._init_kvstore(trainer)
        finally:
            trainer._kvstore_params, trainer._optimizer = asked, optimizer
        if not self.on_store:
            self._first_key = stores.reserve_keys(self.kind, len(self.params) + 1)
        elif not self.is_distributed:
            updater = trainer._kvstore._updater
            updater.states = trainer._updaters[0].states
            updater.states_synced = trainer._updaters[0].states_synced

    def reopen_keys(self) -> None:
        """Takes over a stock trainer's kvstore, whose keys may carry 16-bit values."""
        self._first_key = stores.reserve_keys(self.kind, len(self.params) + 1)
        if not self.on_store:
            self.trainer._params_to_init = list(self.params)

    def share_weights(self) -> None:
        """Starts all devices and ranks from the first one's weights."""
        trainer = self.trainer
        store = stores.HorovodStore(trainer._process_set) if self._horovod else trainer._kvstore
        if store is not None:
            for index, param in enumerate(self.params):
                stores.share(store, self._first_key + index, weights_of(param))
        trainer._params_to_init = []

    def reduce(self, votes: nd.NDArray | None) -> nd.NDArray | None:
        """Sums the gradients in place, and returns `votes` summed over the ranks."""
        trainer = self.trainer
        if votes is None:
            trainer._allreduce_grads()
            return None
        # As one more gradient, the votes go through whatever a subclass reduces with.
        if self._votes is None:
            self._votes = gluon.Parameter("votes", shape=votes.shape, init="zeros")
            self._votes.initialize(ctx=self.contexts[0])
            if trainer._kvstore is not None:
                key = self._first_key + len(self.params)
                stores.share(trainer._kvstore, key, weights_of(self._votes))
        total = votes.copyto(self._votes.grad())
        trainer._params = [*self.params, self._votes]
        try:
            trainer._allreduce_grads()
        finally:
            trainer._params = self.params
        return total

    def reduce_on_kvstore(self) -> None:
        trainer = self.trainer
        if trainer._kvstore is not None:
            for index, param in enumerate(trainer._params):
                if param.grad_req != "null":
                    key = self._first_key + index
                    stores.add_up(trainer._kvstore, key, param.list_grad(), -index)


def _for_servers(optimizer: Any) -> Any:
    """A copy without the mixin. A server runs inside `import mxnet`, and cannot import gluon_mp."""
    kinds = type(optimizer).__mro__
    stock = next(k for k in kinds if not any(_is_ours(base) for base in k.__mro__))
    lost = any("update" in vars(k) and not _is_ours(k) for k in kinds[: kinds.index(stock)])
    raises = stock is mx.optimizer.DCASGD and optimizer.momentum
    if lost or raises or stock is mx.optimizer.Optimizer:
        raise ValueError(
            f"a kvstore server cannot run this {type(optimizer).__name__}, which needs gluon_mp; "
            "use a stock optimizer, or kvstore='dist_sync' with update_on_kvstore=False"
        )
    plain = copy.copy(optimizer)
    plain.__class__ = stock
    if _is_ours(kinds[0]) and stock not in (mx.optimizer.LARS, mx.optimizer.LAMB):
        plain.aggregate_num = 0
    return plain


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("gluon_mp.")


class Base(gluon.Trainer):
    """Routes the stock trainer's own use of its kvstore through `Parts`."""

    _parts: Parts

    def _check_contexts(self) -> list[mx.Context]:
        return super()._check_contexts() or [mx.cpu()]

    def _init_kvstore(self) -> None:
        self._parts._create_store(self._must_check() is not None)

    def _must_check(self) -> str | None:
        raise NotImplementedError

    def _init_params(self) -> None:
        if self._update_on_kvstore:
            super()._init_params()
        else:
            self._parts.share_weights()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        if self._update_on_kvstore:
            super()._update(ignore_stale_grad)
        else:
            # A subclass with a copy of the stock `step` arrives here, and must be checked too.
            self.update(self._scale / self._optimizer.rescale_grad, ignore_stale_grad)

    def _allreduce_grads(self) -> None:
        if self._update_on_kvstore:
            super()._allreduce_grads()
        else:
            self._parts.reduce_on_kvstore()
