"""Runs a Trainer's step in its fixed order: reduce, check, unscale and clip, update."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from mxnet import nd
from mxnet.gluon import Parameter

from ..._checkpoint import states
from ..._checkpoint.records import count
from ..._dtypes import FLOAT32, HALVES
from ..._mxnet.arrays import is_gpu
from ..._mxnet.gluon.buffers import parameter_dtypes, trainable, trainer_of
from ..._mxnet.patches import Hold
from ..._mxnet.trainers import TrainerInternals
from ..._native import loader
from ..._runtime import install, statistics
from ..._runtime.block_flags import is_recomputed
from ..._runtime.launch import loss_heads
from ..._runtime.scope import active_policy
from ..._runtime.statistics import Owner
from ..._warnings import warn_once
from ...optimizer._mixin import with_masters
from .. import invalid_gradients
from ..scalers import ScalerChoice, number
from . import update
from .check import Check, check
from .gradients import Gradients, ScaledFor
from .reduction import Reducer
from .schedules import SchedulerProgress

#: The Steppers of all live Trainers. A loss may reach any of their parameters, so loss scaling
#: has to tell them all.
live_steppers: WeakSet["Stepper"] = WeakSet()
#: How many steps all Trainers have "checked" so far, and how many of those they have "skipped".
step_counts: Counter[str] = Counter()


class Stepper:
    """The state and logic that a `gluon_mp.Trainer` adds to `gluon.Trainer`."""

    #: Whether a kvstore in this process may run the optimizer, as it does by default in MXNet.
    may_update_on_store = False
    #: Whether the Trainer's subclass overrides `_allreduce_grads`, and whether `_update`.
    subclass_reduces = subclass_updates = False

    def __init__(self, internals: TrainerInternals, order: list[int]) -> None:
        self.internals = internals
        #: Parameter indices in the order in which the user gave them.
        self.order = order
        self.reducer = Reducer(internals)
        self.gradients = Gradients(internals)
        self.scaling = ScalerChoice(internals.params)
        self.schedule = SchedulerProgress(internals.optimizer.lr_scheduler)
        self.skipped_steps = 0
        self.members = set(internals.params)
        self._max_grad_norm: float | None = None
        self._layers = {_layer_of(param) for param in internals.params}
        self._last_step = 0
        self._statistics_patches: Hold | None = None
        # Accept the running statistics so far, so that a skipped first step does not undo the
        # forward passes that ran before this Trainer existed.
        self._settle_statistics(skipped=False)
        live_steppers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _last_step=statistics.now())
        live_steppers.add(self)

    def configure(self, loss_scaler: Any, max_grad_norm: float | None) -> None:
        """Sets the Trainer's two arguments. None leaves a setting as it is."""
        limit = self._max_grad_norm
        if max_grad_norm is not None:
            limit = number("max_grad_norm", max_grad_norm, 1e-30)
        self.scaling.choose(loss_scaler)
        self._max_grad_norm = limit
        self._prepare_check()

    def must_check(self) -> str | None:
        """The feature that needs the overflow check, or None if nothing needs it."""
        policy = active_policy()
        if policy is not None and (policy.casts or policy.loss_scale):
            return "AMP"
        if self.scaling.is_chosen or self.gradients.scale.of_loss != 1:
            return "loss scaling"
        if self._max_grad_norm is not None:
            return "max_grad_norm"
        return "a 16-bit parameter" if _has_halves(self.internals) else None

    def _prepare_check(self) -> bool:
        """Returns whether steps are checked. If so, starts to snapshot running statistics."""
        if because := self.must_check():
            self.reducer.refuse_unchecked(because)
            self._statistics_patches = self._statistics_patches or install.hold(*install.STATISTICS)
        return bool(because)

    def follow_policy(self) -> None:
        """Gives the optimizer the mixin, and master weights if the opt level asks for them."""
        optimizer, policy = with_masters(self.internals.optimizer), active_policy()
        if policy is not None and policy.master_weights:
            optimizer.multi_precision = True

    def progress(self) -> dict[str, Any]:
        """The state of the scheduler, the loss scaler and the skip counter, for a checkpoint."""
        return {
            "schedule": self.schedule.progress(self.internals.optimizer),
            "scaler": self.scaling.record(),
            "skipped_steps": self.skipped_steps,
        }

    def prepare_resume(self, progress: dict[str, Any]) -> Callable[[], None]:
        """Validates a result of `progress`, and returns a function that restores it."""
        scheduler, values = progress["schedule"]["class"], dict(progress["schedule"]["progress"])
        # A file from a stock Trainer has no loss scaler.
        restore_scaler = "scaler" in progress and self.scaling.prepare_resume(progress["scaler"])
        skipped = count("skipped_steps", progress.get("skipped_steps", self.skipped_steps), 0)

        def resume() -> None:
            self.schedule.resume(self.internals.optimizer, scheduler, values)
            self.skipped_steps = skipped
            if restore_scaler:
                restore_scaler()

        return resume

    def _can_update_on_store(self) -> bool:
        """Whether the kvstore can run the optimizer after our check, as it does in MXNet's step."""
        return (
            self.may_update_on_store
            and len(self.internals.contexts) > 1
            and self.internals.has_private_store
            and not (self.subclass_reduces or self.subclass_updates or _has_halves(self.internals))
            and self._max_grad_norm is None
        )

    def open_store(self, locally: bool) -> None:
        self.reducer.open_store(locally)
        # A kvstore that ran the optimizer had one set of states. If MXNet has reset that kvstore
        # and the devices now update, copy the states to each device.
        first, *others = self.internals.updaters
        has_one_set = first.states and others and not any(other.states for other in others)
        if has_one_set and not self.internals.on_store:
            states.take_over(self)

    def _prepare(self, is_whole_step: bool) -> bool:
        """Decides whether the kvstore or each device updates. Returns whether to check the step."""
        internals = self.internals
        self.gradients.collect()
        checks, may_use_store = self._prepare_check(), self._can_update_on_store()
        if checks and internals.on_store and not may_use_store:
            states.take_over(self)
        self.follow_policy()
        if not internals.has_store:
            _warn_of_idle_options(internals)
            self.open_store(locally=checks and not (may_use_store and is_whole_step))
        if internals.on_store:
            for updater in internals.updaters[1:]:
                updater.states.clear()
        internals.open_keys()
        return checks

    def _reduce(self) -> None:
        has_reduction = self.subclass_reduces or self.internals.store is not None
        if has_reduction and not self.gradients.is_reduced:
            known_scales = (peer.scaling.scaler.loss_scale for peer in live_steppers)
            self.reducer.reduce(self.gradients, known_scales)

    @invalid_gradients.may_read
    def allreduce(self, stock_allreduce: Callable[[], None]) -> None:
        """`Trainer.allreduce_grads`. It calls MXNet's method if the kvstore runs the optimizer."""
        if not trainable(self.internals.params):
            return
        self._prepare(is_whole_step=False)
        if self.internals.on_store:
            self.gradients.leave_to_stock()
            stock_allreduce()
        elif not self.gradients.is_reduced:
            self._reduce()
            self.gradients.float32.write_back()

    @invalid_gradients.may_read
    def step(
        self,
        batch_size: Any,
        ignore_stale: bool,
        stock_step: Callable[[Any, bool], None],
        reduce: bool,
        through_subclass: bool = True,
    ) -> bool:
        """`Trainer.step`, or `Trainer.update` if not `reduce`. Returns whether it updated.

        It calls MXNet's `stock_step` if the kvstore runs the optimizer with no check.
        """
        internals, gradients = self.internals, self.gradients
        if isinstance(batch_size, nd.NDArray):
            batch_size = batch_size.asscalar()
        if not math.isfinite(batch_size) or batch_size == 0:
            raise ValueError(f"batch_size is {batch_size!r}; give the number of samples, or 1")
        indices = trainable(internals.params)
        if not indices:
            gradients.clear()
            return False
        checks = self._prepare(is_whole_step=reduce)
        if internals.on_store and not (checks and reduce):
            gradients.leave_to_stock()
            stock_step(batch_size, ignore_stale)
            self._settle_statistics(skipped=False)
            return True
        if not ignore_stale:
            gradients.refuse_stale(indices)
        if checks and gradients.scale.scaled_for is ScaledFor.NOBODY and gradients.fresh:
            self._warn_if_scale_is_missing()
        if reduce and not internals.on_store:
            self._reduce()
        internals.optimizer.rescale_grad = internals.rescale / batch_size
        is_subclass = through_subclass and self.subclass_updates
        apply = update.through_subclass if is_subclass else update.directly
        return self._update(indices, checks, update.on_store if internals.on_store else apply)

    def _warn_if_scale_is_missing(self) -> None:
        is_scaled_elsewhere = loss_heads.auto_scaling or self.internals.stock_scaler
        if not is_scaled_elsewhere and self.scaling.is_asked_for:
            warn_once(
                "step() got gradients of a loss that was not scaled, so small float16 values may "
                "have become zero. Call backward inside `with amp.scale_loss(loss, trainer)`, or "
                "pass loss_scaler='none'."
            )

    def _update(self, indices: list[int], checks: bool, apply: Callable[..., None]) -> bool:
        """Applies the new gradients, unless one is not finite. Returns whether it did."""
        gradients, stock_scaler = self.gradients, self.internals.stock_scaler
        work = gradients.to_apply(indices)
        factors = [1 / gradients.scale.carried] * len(work)
        step_counts["checked"] += checks
        if stock_scaler is not None and stock_scaler.has_overflow(self.internals.params):
            self._finish(skipped=True)
            return False
        # With a stale gradient, even an unchecked step must learn if another rank has written it.
        is_distributed = gradients.ranks_with_grad is not None
        if checks or (is_distributed and len(gradients.written_indices()) < len(indices)):
            found = check(gradients, work, needs_norm=self._max_grad_norm is not None)
            if checks and not found.is_finite():
                self._skip(found)
                return False
            work = found.work
            if self._max_grad_norm is not None:
                factors = [self._clip(f, x.sum()) for f, x in zip(factors, found.sums, strict=True)]
        apply(gradients, work, factors)
        updated = any(part.indices for part in work)
        if checks and updated:
            self._tell_scaler(finite=True)
        self._finish(skipped=False)
        return updated

    def _clip(self, factor: float, sum_of_squares: float) -> float:
        """Lowers the gradients' `factor` if that is needed to keep their norm within the limit."""
        norm = abs(factor * self.internals.optimizer.rescale_grad) * math.sqrt(sum_of_squares)
        limit = self._max_grad_norm or math.inf
        return factor if norm <= limit else factor * limit / norm

    def _tell_scaler(self, finite: bool) -> bool:
        scaler, (scaled_for, of_loss, _) = self.scaling.scaler, self.gradients.scale
        if scaled_for is ScaledFor.NOBODY:
            # Automatic scaling has already retried with lower scales, so do not lower it again.
            of_loss = math.inf if loss_heads.auto_scaling else scaler.loss_scale
        return scaler._update(finite, of_loss)

    def _skip(self, found: Check) -> None:
        """Skips the step, and raises if the loss scaler's patience has run out."""
        bad = set() if self._tell_scaler(finite=False) else found.non_finite_indices()
        self._finish(skipped=True)
        if bad:
            first = self.internals.params[min(bad, key=self.order.index)]
            raise FloatingPointError(
                f"the gradient of {first.name} is the first that is not finite, and step after "
                f"step has been skipped at a loss scale of {self.scaling.scaler.loss_scale:g}, "
                "which goes no lower. The weights are those of the last good step. Look for inf or "
                "NaN in the data and the loss, or lower the learning rate or the loss scale."
            )

    def _finish(self, skipped: bool) -> None:
        self.skipped_steps += skipped
        step_counts["skipped"] += skipped
        self.gradients.clear()
        self._settle_statistics(skipped)

    def _settle_statistics(self, skipped: bool) -> None:
        """Keeps BatchNorm's new running statistics, or restores the old ones if `skipped`."""
        if not statistics.are_any():
            return
        if skipped or any(x is not self and x.gradients.accumulates() for x in live_steppers):
            statistics.settle(skipped, self._last_step, self._owner_of)
        else:
            statistics.release(self._last_step)
        self._last_step = statistics.now()

    def _owner_of(self, param: Parameter) -> Owner:
        if self._owns(param):
            return Owner.SELF
        owners = [other.gradients for other in live_steppers if other._owns(param)]
        if any(gradients.accumulates() for gradients in owners):
            return Owner.OTHER_ACCUMULATING
        return Owner.OTHER if owners or trainer_of(param) is not None else Owner.NOBODY

    def _owns(self, param: Parameter) -> bool:
        """Whether this Trainer has the running statistic `param`, or else trains its layer."""
        if trainer_of(param) is None:
            return _layer_of(param) in self._layers
        return param in self.members


def _layer_of(param: Parameter) -> str:
    return param.name.rpartition("_")[0].removesuffix("_running").removesuffix("_moving")


def _has_halves(internals: TrainerInternals) -> bool:
    return not parameter_dtypes(internals.params).isdisjoint(HALVES)


def _warn_of_idle_options(internals: TrainerInternals) -> None:
    """Warns if `master=` or `recompute` was asked for, but cannot save any memory in this run."""
    storage, policy = internals.optimizer._storage, active_policy()
    if storage and storage.master != FLOAT32 and not _has_halves(internals):
        warn_once(
            f"master={storage.master!r} saves nothing, since no weight here is 16-bit. "
            "Use opt_level='O2', or gluon_mp.cast.",
            "--opt-level O2, or leave out --master",
        )
    is_native = not (loader.absence() or is_gpu(internals.contexts[0]))
    is_mixed = (policy and policy.casts) or _has_halves(internals)
    if any(map(is_recomputed, internals.params)) and not (is_native and is_mixed):
        warn_once(
            "recompute saves nothing here. It acts on the native core's layers, which need a "
            "CPU and mixed precision."
        )
