"""Gives our step to the `gluon.Trainer`s and Modules that other code has built, in place."""

import functools
import os
from typing import Any

import mxnet as mx

from .._checkpoint import archive, states
from .._dtypes import BFLOAT16, FLOAT32
from .._files import replacing
from .._mxnet import binding
from .._mxnet.arrays import dtype_of
from .._mxnet.gluon.buffers import parameter_dtype
from .._mxnet.trainers import StockTrainer, TrainerInternals, is_horovod
from .._runtime.scope import active_policy, casting_policy
from .._warnings import warn_once
from . import updaters
from .trainer import Trainer, attach, make_stepper
from .updaters import StockUpdater, TrainerUpdater, adopt_optimizer, keep_masters


def equip_in_place(trainer: Any, loss_scaler: Any, max_grad_norm: float | None) -> None:
    """`amp.init_trainer`: turns a stock or adopted Trainer into a full `gluon_mp.Trainer`."""
    if isinstance(trainer, Trainer):
        trainer._stepper.configure(loss_scaler, max_grad_norm)
        if isinstance(trainer, _Adopted):
            _promote(trainer)
    elif isinstance(trainer, StockTrainer):
        _become(Trainer, trainer, loss_scaler, max_grad_norm)
    else:
        raise TypeError(f"amp.init_trainer takes a gluon.Trainer, not {type(trainer).__name__}")


def _promote(trainer: Any) -> None:
    """Turns an adopted Trainer into a full one, which saves in our format and never unpickles."""
    stepper = trainer._stepper
    internals, stepper.may_update_on_store = stepper.internals, False
    if internals.on_store:
        states.take_over(stepper)
    full = [internals.states_on(device) for device in range(len(internals.updaters))]
    internals.updaters[:] = [mx.optimizer.get_updater(internals.optimizer) for _ in full]
    internals.set_states(full)
    trainer.__class__ = _class_for(trainer._stock_class, Trainer)


def adopt_trainer(trainer: StockTrainer) -> None:
    """Gives our step to a `gluon.Trainer`, but keeps MXNet's formats for its states.

    Call it when `gluon.Trainer.__init__` has returned. A subclass's own may still be running.
    """
    if isinstance(trainer, Trainer):
        return
    internals = TrainerInternals(trainer)
    if obstacle := _obstacle(internals):
        _leave_to_stock(internals, obstacle)
        return
    internals.updaters[:] = [TrainerUpdater(internals) for _ in internals.updaters]
    _become(_Adopted, trainer, None, None)
    trainer._stepper.may_update_on_store = True
    keep_masters(adopt_optimizer(internals.optimizer))


def adopt_module(module: mx.mod.Module) -> None:
    """Gives a float32 Module the fused step, unless its kvstore runs the optimizer.

    Call it when `init_optimizer` has returned.
    """
    stock = binding.updater_of(module)
    weights = binding.weights_of(module)
    # The fused step takes no sparse weight, and stock's own updater is quicker for those.
    packs_states = any(name != FLOAT32 for name in updaters.default_storage.values())
    may_gain = packs_states or all(weight.stype == "default" for weight in weights)
    is_plain = may_gain and all(dtype_of(weight) == FLOAT32 for weight in weights)
    if casting_policy() and type(stock) is mx.optimizer.Updater and is_plain:
        updater = StockUpdater(adopt_optimizer(stock.optimizer))
        updater.states, updater.states_synced = stock.states, stock.states_synced
        binding.set_updater(module, updater)


def _obstacle(internals: TrainerInternals) -> str | None:
    """The setting, if any, with which the gradients cannot be checked before they are applied."""
    if is_horovod(internals.optimizer):
        return "Horovod's DistributedOptimizer"
    return "compression_params" if internals.compression else internals.why_on_store()


def _leave_to_stock(internals: TrainerInternals, obstacle: str) -> None:
    policy = active_policy()
    warn_once(
        f"{obstacle} needs stock's step, so this trainer keeps it, with float32 weights. Its "
        "gradients are not checked for overflow."
    )
    our_dtypes = {BFLOAT16, policy.parameter_dtype if policy else FLOAT32} - {FLOAT32}
    for param in internals.params:
        if parameter_dtype(param) in our_dtypes:
            param.cast(FLOAT32)


def _become(ours: type, trainer: Any, loss_scaler: Any, max_grad_norm: float | None) -> None:
    stepper = make_stepper(trainer, None, loss_scaler, max_grad_norm)
    trainer.__class__ = _class_for(trainer.__class__, ours)
    attach(trainer, stepper)
    states.take_over(stepper)
    stepper.reducer.reopen_keys()


@functools.cache
def _class_for(stock: Any, ours: type) -> type:
    """The class that adds `ours` (`Trainer` or `_Adopted`) to `gluon.Trainer` or its subclass."""
    if stock is StockTrainer and ours is Trainer:
        return Trainer

    def reduce(self: Any, protocol: int) -> Any:
        # This class cannot be imported by name, so pickles store its bases and call `_unpickle`.
        return _unpickle, (stock, ours), *stock.__reduce_ex__(self, max(protocol, 2))[2:]

    # List the user's subclass first, so that its `super().step` calls our step.
    bases = (ours,) if stock is StockTrainer else (stock, ours)
    members = {"__reduce_ex__": reduce, "__doc__": stock.__doc__, "_stock_class": stock}
    return type(stock.__name__, bases, members)


def _unpickle(stock: type, ours: type) -> Any:
    return object.__new__(_class_for(stock, ours))


class _Adopted(Trainer):
    """A Trainer that saves its states in MXNet's format, so that they load without gluon_mp."""

    def save_states(self, fname: str | os.PathLike[str]) -> None:
        content = self._stepper.internals.updaters[0].get_states(dump_optimizer=True)
        with replacing(fname) as scratch:
            scratch.write_bytes(content)

    def load_states(self, fname: str | os.PathLike[str]) -> None:
        if not archive.is_pickle(archive.head_of(fname)):
            super().load_states(fname)
            return
        # As in MXNet, the optimizer and scheduler in the file replace the Trainer's.
        internals = self._stepper.internals
        internals.load_pickle(fname)
        # MXNet restores the update counts for one device only, so copy them to the others.
        if len(internals.contexts) > 1 and not internals.on_store:
            states.take_over(self._stepper)
