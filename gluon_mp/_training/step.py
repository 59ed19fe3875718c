"""One step: reduce, check, unscale and clip, update."""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np
from mxnet.gluon import Parameter

from .._dtypes import FLOAT16, HALVES
from .._mxnet.buffers import grads_of, parameter_dtypes, trainer_of, weights_of
from .._policy.levels import active_policy
from .._warnings import warn_once
from ..optimizer._mixin import scaling_gradients
from . import statistics, survey
from .gradients import Gradients
from .parts import Parts
from .scalers import LossScaler, make_scaler, number
from .statistics import Owner
from .tracking import Schedule, numbers_of
from .watching import watch_statistics

LIVE: "weakref.WeakSet[Stepper]" = weakref.WeakSet()


class _Work(NamedTuple):
    """What one device would apply."""

    device: int
    indices: list[int]
    grads: list[Any]


class Stepper:
    """All that a Trainer adds to the stock one."""

    def __init__(self, parts: Parts, order: list[int]) -> None:
        self.parts = parts
        #: Parameter indices in the order in which the user gave them.
        self.order = order
        self.gradients = Gradients(parts)
        self.schedule = Schedule(parts.optimizer.lr_scheduler)
        self.skipped_steps = 0
        self._chosen_scaler: LossScaler | None = None
        self._max_grad_norm: float | None = None
        self._default_scalers: dict[Any, LossScaler] = {}
        self._layers = {_layer_of(param) for param in parts.params}
        self.members = set(parts.params)
        self._last_step = 0
        # Forward passes before this trainer are not its to undo.
        self.settle(skipped=False)
        LIVE.add(self)

    def configure(self, loss_scaler: Any, max_grad_norm: float | None) -> None:
        scaler = self._chosen_scaler if loss_scaler is None else make_scaler(loss_scaler)
        if max_grad_norm is not None:
            self._max_grad_norm = number("max_grad_norm", max_grad_norm, 1e-30)
        self._chosen_scaler = scaler
        if because := self.must_check():
            self.parts.refuse_store_updates(because)
            watch_statistics()

    @property
    def scaler(self) -> LossScaler:
        """The user's, or else the one for the precision of the moment: `amp.init` may come late."""
        if self._chosen_scaler is not None:
            return self._chosen_scaler
        policy = active_policy()
        choice = policy.loss_scale if policy else None
        decided = policy is not None and policy.casts and policy.dtype == FLOAT16
        if choice is None and not decided and FLOAT16 in parameter_dtypes(self.parts.params):
            choice = "dynamic"
        return self.default_scaler(choice or "none")

    def default_scaler(self, choice: Any) -> LossScaler:
        if choice not in self._default_scalers:
            self._default_scalers[choice] = make_scaler(choice)
        return self._default_scalers[choice]

    def must_check(self) -> str | None:
        """Why a step has to look at its gradients, or None if it is a stock step."""
        policy = active_policy()
        if policy is not None and (policy.casts or policy.loss_scale):
            return "AMP"
        if self._chosen_scaler is not None or self.gradients.loss_scale not in (None, 1):
            return "loss scaling"
        if self._max_grad_norm is not None:
            return "max_grad_norm"
        if not parameter_dtypes(self.parts.params).isdisjoint(HALVES):
            return "a 16-bit parameter"
        return None

    def follow_policy(self) -> None:
        policy = active_policy()
        if policy is not None and policy.master_weights:
            self.parts.optimizer.multi_precision = True

    def reduce(self) -> None:
        self.gradients.reduce(lambda: [stepper.scaler.loss_scale for stepper in LIVE])

    def refuse_stale(self) -> None:
        parts, gradients = self.parts, self.gradients
        for index in gradients.trainable():
            for device, ctx in enumerate(parts.contexts):
                if (index, device) not in gradients.fresh:
                    raise UserWarning(
                        f"Gradient of Parameter `{parts.params[index].name}` on context {ctx} has "
                        "not been updated by backward since last `step`. If the model is meant to "
                        "leave it out, call step with ignore_stale_grad=True."
                    )

    def update(self, rescale: float, checks: bool) -> bool:
        """Applies the collected gradients, unless one is not finite. Says whether it did."""
        parts, gradients = self.parts, self.gradients
        gradients.take_edits()
        parts.optimizer.rescale_grad = rescale
        work = self._work()
        factors = [1 / (gradients.scale or 1.0)] * len(work)
        if checks or (gradients.voters is not None and self._has_stale()):
            sums, overflows, work = self._inspect(work)
            if checks and not all(
                math.isfinite(sum(found.tolist())) for found in (*sums, overflows)
            ):
                self._skip(work, overflows)
                return False
            if self._max_grad_norm is not None:
                factors = [self._clip(*pair) for pair in zip(factors, sums, strict=True)]
        self._apply(work, factors)
        updated = any(indices for _, indices, _ in work)
        if checks and updated:
            self._tell_scaler(finite=True)
        self._finish(skipped=False)
        return updated

    def _has_stale(self) -> bool:
        gradients = self.gradients
        return len({index for index, _ in gradients.fresh}) < len(gradients.trainable())

    def _work(self) -> list[_Work]:
        parts, gradients = self.parts, self.gradients
        trainable, fresh = gradients.trainable(), gradients.fresh
        if gradients.reduced and gradients.voters is None:
            written = {index for index, _ in fresh}
            trainable = [index for index in trainable if index in written]
        work = []
        for device in range(len(parts.contexts)):
            # A sum is new on every device if it was on any.
            indices = [i for i in trainable if gradients.reduced or (i, device) in fresh]
            if indices:
                grads = [grads_of(parts.params[index])[device] for index in indices]
                work.append(_Work(device, indices, grads))
        return work

    def _inspect(self, work: list[_Work]) -> tuple[list[np.ndarray], np.ndarray, list[_Work]]:
        """The step's one wait: sums of squares, earlier overflows, and what any rank wrote."""
        gradients, contexts = self.gradients, self.parts.contexts
        vectors = []
        for device, _, grads in work:
            if self._max_grad_norm is None:
                vectors += survey.check(grads, contexts[device])
            else:
                vectors.append(survey.squares(grads, contexts[device]))
        notes = [note for note in (gradients.overflows, gradients.voters) if note is not None]
        found = survey.fetch(vectors + notes)
        if gradients.reduced and gradients.voters is not None:
            work = [_only(found[-1] > 0, part) for part in work]
        overflows = np.zeros(0) if gradients.overflows is None else found[len(vectors)]
        return found[: len(vectors)], overflows, work

    def _clip(self, factor: float, sums: np.ndarray) -> float:
        norm = abs(factor * self.parts.optimizer.rescale_grad) * math.sqrt(sums.sum())
        limit = self._max_grad_norm or math.inf
        return factor if norm <= limit else factor * limit / norm

    def _apply(self, work: list[_Work], factors: list[float]) -> None:
        parts = self.parts
        optimizer = parts.optimizer
        # Replicas share one optimizer, and would drift apart if each moved its counters on.
        shared = (optimizer, optimizer.lr_scheduler) if len(work) > 1 else ()
        before = [(owner, numbers_of(owner)) for owner in shared if numbers_of(owner)]
        for (device, indices, grads), factor in zip(work, factors, strict=True):
            if indices:
                for owner, numbers in before:
                    vars(owner).update(numbers)
                weights = [weights_of(parts.params[index])[device] for index in indices]
                with scaling_gradients(optimizer, factor):
                    parts.update(device, indices, weights, grads)

    def _tell_scaler(self, finite: bool) -> bool:
        scaler, used = self.scaler, self.gradients.loss_scale
        if used is None and self.gradients.fresh and scaler.loss_scale != 1:
            policy = active_policy()
            if self._chosen_scaler is not None or (policy is not None and policy.loss_scale):
                warn_once(
                    "step() got gradients of a loss that was not scaled, so small float16 values "
                    "may have become zero. Call backward inside `with amp.scale_loss(loss, "
                    "trainer)`, or pass loss_scaler='none'."
                )
        return scaler._update(finite, used or scaler.loss_scale)

    def _skip(self, work: list[_Work], overflows: np.ndarray) -> None:
        self.skipped_steps += 1
        culprit = None if self._tell_scaler(finite=False) else self._first_bad(work, overflows)
        self._finish(skipped=True)
        if culprit is not None:
            raise FloatingPointError(
                f"the gradient of {culprit.name} is the first that is not finite, and step after "
                f"step has been skipped at a loss scale of {self.scaler.loss_scale:g}, which goes "
                "no lower. The weights are those of the last good step. Look for inf or NaN in the "
                "data and the loss, or lower the learning rate or the loss scale."
            )

    def _first_bad(self, work: list[_Work], overflows: np.ndarray) -> Parameter:
        bad = set(np.flatnonzero(~np.isfinite(overflows)))
        for device, indices, grads in work:
            if indices:
                sums = survey.squares(grads, self.parts.contexts[device]).asnumpy()
                bad.update(np.compress(~np.isfinite(sums), indices))
        return self.parts.params[next(index for index in self.order if index in bad)]

    def _finish(self, skipped: bool) -> None:
        self.gradients.clear()
        self.settle(skipped)

    def settle(self, skipped: bool) -> None:
        statistics.settle(skipped, self._last_step, self._owner_of)
        self._last_step = statistics.now()

    def _owner_of(self, param: Parameter) -> Owner:
        if self._owns(param):
            return Owner.SELF
        owners = [other.gradients for other in LIVE if other._owns(param)]
        if any(gradients.accumulates() for gradients in owners):
            return Owner.OTHER_ACCUMULATING
        return Owner.OTHER if owners or trainer_of(param) is not None else Owner.NOBODY

    def _owns(self, param: Parameter) -> bool:
        """A trainer of only the trainable parameters owns the statistics of their layers too."""
        if trainer_of(param) is None:
            return _layer_of(param) in self._layers
        return param in self.members


def _layer_of(param: Parameter) -> str:
    return param.name.rpartition("_")[0].removesuffix("_running").removesuffix("_moving")


def _only(wanted: np.ndarray, work: _Work) -> _Work:
    kept = [at for at, index in enumerate(work.indices) if wanted[index]]
    return _Work(work.device, [work.indices[at] for at in kept], [work.grads[at] for at in kept])
