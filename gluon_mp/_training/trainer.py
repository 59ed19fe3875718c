"""The Trainer, and how a stock trainer becomes one."""

import functools
import math
import os
from typing import Any

from mxnet import gluon

from ..optimizer import create
from ..optimizer._mixin import with_masters
from . import states
from .parts import Base, Parts
from .scalers import LossScaler
from .step import Stepper
from .stores import is_horovod
from .watching import watch_statistics


class Trainer(Base):
    """A `gluon.Trainer` that checks gradients before it writes, and unscales and clips in float32.

    It takes the stock arguments, and:

    `loss_scaler`
        A `DynamicLossScaler`, `StaticLossScaler` or `NoLossScaler`, or "dynamic", a number or
        "none". By default float16 is scaled dynamically and nothing else is scaled.
    `max_grad_norm`
        The limit for the global norm of the gradients, once divided by the batch size.
    `kvstore="horovod"`
        Sums gradients over Horovod's ranks, as "dist_sync" does over its workers: with either,
        `step` takes the batch size of all ranks together.

    With AMP off, float32 weights and neither new argument, it steps as the stock trainer does.
    """

    _stepper: Stepper

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        loss_scaler: LossScaler | str | float | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if isinstance(optimizer, str):
            optimizer, optimizer_params = create(optimizer, **(optimizer_params or {})), None
        super().__init__(
            params, optimizer, optimizer_params, kvstore, compression_params, update_on_kvstore
        )
        self._stepper = _equip(self, params, loss_scaler, max_grad_norm)
        self._parts = self._stepper.parts

    @property
    def loss_scale(self) -> float:
        """The factor that `amp.scale_loss` will apply next."""
        return self._stepper.scaler.loss_scale

    @property
    def skipped_steps(self) -> int:
        """How many steps of this run met a non-finite gradient and changed nothing."""
        return self._stepper.skipped_steps

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> bool:
        """Reduces, checks, unscales, clips and applies the gradients. Says whether it updated."""
        return self._step(batch_size, ignore_stale_grad, reduce=True)

    def allreduce_grads(self) -> None:
        """Sums the gradients over devices and ranks, in float32. `update` applies them."""
        gradients = self._stepper.gradients
        if not gradients.trainable():
            return
        self._prepare()
        if self._parts.on_store:
            gradients.hand_back()
            super().allreduce_grads()
        elif not gradients.reduced:
            self._stepper.reduce()
            gradients.hand_over()

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> bool:
        """`step`, for gradients that `allreduce_grads` has summed. Says whether it updated."""
        return self._step(batch_size, ignore_stale_grad, reduce=False)

    def save_states(self, fname: str | os.PathLike[str]) -> None:
        """Writes masters, optimizer states, counters and the loss scaler, atomically."""
        states.save_states(self._stepper, fname)

    def load_states(self, fname: str | os.PathLike[str]) -> None:
        """Reads what `save_states` or a stock trainer wrote. A ValueError changes nothing."""
        states.load_states(self._stepper, fname)

    def _must_check(self) -> str | None:
        return self._stepper.must_check()

    def _prepare(self) -> bool:
        """Settles where this step updates, and says whether it checks its gradients."""
        stepper, parts = self._stepper, self._parts
        stepper.gradients.collect()
        because = stepper.must_check()
        if because:
            parts.refuse_store_updates(because)
            if parts.on_store:
                states.take_over(stepper)
            stepper.follow_policy()
            watch_statistics()
        parts.connect(locally=bool(because))
        return bool(because)

    def _step(self, batch_size: float, ignore_stale_grad: bool, reduce: bool) -> bool:
        stepper = self._stepper
        gradients = stepper.gradients
        if not math.isfinite(batch_size) or batch_size == 0:
            raise ValueError(f"batch_size is {batch_size!r}; give the number of samples, or 1")
        if not gradients.trainable():
            gradients.clear()
            return False
        checks = self._prepare()
        if self._parts.on_store:
            gradients.hand_back()
            (super().step if reduce else super().update)(batch_size, ignore_stale_grad)
            stepper.settle(skipped=False)
            return True
        if not ignore_stale_grad:
            stepper.refuse_stale()
        if reduce:
            stepper.reduce()
        return stepper.update(self._parts.rescale / batch_size, checks)


def _equip(
    trainer: gluon.Trainer, given: Any, loss_scaler: Any, max_grad_norm: float | None
) -> Stepper:
    parts = Parts(trainer)
    if is_horovod(parts.optimizer):
        raise TypeError(
            "Horovod's DistributedOptimizer sums gradients inside the update, too late for an "
            "overflow check. Pass the optimizer that it wraps, and kvstore='horovod'."
        )
    stepper = Stepper(parts, states.order_of(parts.params, given))
    stepper.configure(loss_scaler, max_grad_norm)
    with_masters(parts.optimizer)
    stepper.follow_policy()
    return stepper


@functools.cache
def _class_for(stock: Any) -> type:
    if stock is gluon.Trainer:
        return Trainer
    # The subclass comes first, so that its `super().step` reaches the checked step.
    return type(stock.__name__, (stock, Trainer), {})


def adopt(trainer: Any, loss_scaler: Any, max_grad_norm: float | None) -> None:
    """Turns a stock trainer, or one of a subclass, into a Trainer in place."""
    if isinstance(trainer, Trainer):
        trainer._stepper.configure(loss_scaler, max_grad_norm)
        return
    if not isinstance(trainer, gluon.Trainer):
        raise TypeError(f"amp.init_trainer takes a gluon.Trainer, not {type(trainer).__name__}")
    stepper = _equip(trainer, None, loss_scaler, max_grad_norm)
    trainer.__class__ = _class_for(trainer.__class__)
    trainer._stepper, trainer._parts = stepper, stepper.parts
    states.take_over(stepper)
    stepper.parts.reopen_keys()


def steppers_of(trainers: Any, caller: str) -> list[Stepper]:
    """The workings of a trainer, or of each in a list."""
    listed = trainers if isinstance(trainers, list | tuple) else [trainers]
    for trainer in listed:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"{caller} takes a gluon_mp.Trainer, or a gluon.Trainer that has been through "
                f"amp.init_trainer, or a list of them, not this {type(trainer).__name__}"
            )
    return list(dict.fromkeys(trainer._stepper for trainer in listed))
