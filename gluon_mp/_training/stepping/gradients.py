"""Tracks a Trainer's gradients between steps: which are new, their loss scale, and their sum."""

from collections.abc import Callable
from enum import Enum, auto
from itertools import compress, repeat
from operator import itemgetter
from typing import NamedTuple

import mxnet as mx
from mxnet import autograd, nd

from ..._dtypes import FLOAT32
from ..._mxnet.gluon import buffers
from ..._mxnet.gluon.buffers import grads_of, mark_fresh
from ..._mxnet.trainers import TrainerInternals
from .. import finite
from .float32_grads import Float32Grads


class ScaledFor(Enum):
    """Which Trainer was passed to `amp.scale_loss` with the loss that gave the gradients."""

    NOBODY = auto()
    THIS_TRAINER = auto()
    #: Only other Trainers were, but `backward` reached this Trainer's parameters too.
    OTHER_TRAINERS = auto()


class Scale(NamedTuple):
    scaled_for: ScaledFor = ScaledFor.NOBODY
    #: The factor by which the loss was multiplied.
    of_loss: float = 1.0
    #: The factor that is still in the gradients. It is 1 after `amp.unscale`.
    carried: float = 1.0


_UNSCALED_LOSS = Scale()


class DeviceGrads(NamedTuple):
    """The gradients to apply on one device, with their parameters' indices."""

    device: int
    indices: list[int]
    grads: list[nd.NDArray]


class Gradients:
    """The state of one Trainer's gradients since its last step.

    They can be unscaled once and reduced once, in either order. A new `backward` resets both.
    """

    def __init__(self, internals: TrainerInternals) -> None:
        self.internals, self.params, self.contexts = internals, internals.params, internals.contexts
        #: The length of a vector with a value for each parameter. `Reducer` needs at least three.
        self.width = max(3, len(self.params))
        self.float32 = Float32Grads(self.params)
        #: True while a subclass's `_update` applies gradients that have passed the overflow check.
        self.are_checked = False
        self.clear()

    def clear(self) -> None:
        self.float32.restore()
        #: The gradients that `backward` has written since the last step.
        self.fresh: buffers.Fresh = {}
        self.is_unscaled = self.is_reduced = False
        self.scale = _UNSCALED_LOSS
        #: The autograd nodes of the losses that `amp.scale_loss` has scaled for the next step.
        self.scaled_losses: frozenset[bytes] = frozenset()
        #: For each parameter, NaN if `unscale` or another rank has seen a non-finite gradient.
        self.overflows: nd.NDArray | None = None
        #: For each parameter, how many ranks have a new gradient.
        self.ranks_with_grad: nd.NDArray | None = None

    def accumulates(self) -> bool:
        return buffers.accumulate(self.params)

    def written_indices(self) -> set[int]:
        """The indices of the parameters that have a new gradient on any device."""
        return set(map(itemgetter(0), self.fresh))

    def collect(self) -> buffers.Fresh:
        """Records, and returns, the gradients that `backward` has written since the last call."""
        if self.fresh:
            self.fresh = buffers.still_fresh(self.params, self.fresh)
            self.float32.drop_stale()
        written = buffers.take_fresh(self.params)
        if written:
            self._prepare_for_backward(1.0)
            self.fresh |= written
            if self.scale.scaled_for is ScaledFor.OTHER_TRAINERS:
                self.scale = _UNSCALED_LOSS
        return written

    def leave_to_stock(self) -> None:
        """Sets MXNet's flags for new gradients again, so that MXNet's own step applies them."""
        mark_fresh(self.params, self.fresh)
        self.clear()

    def _has_other_scale(self, factor: float) -> bool:
        """Whether the gradients are still scaled for this Trainer, and not by `factor`."""
        scaled_for, of_loss, carried = self.scale
        return scaled_for is ScaledFor.THIS_TRAINER and carried == of_loss != factor

    def refuse_change(self, factor: float) -> None:
        """Raises if gradients scaled by `factor` would be accumulated onto others."""
        if self._has_other_scale(factor) and self.accumulates():
            remedy = "Step every trainer that shares the scaler or the loss before going on."
            raise _scale_changed(self.scale.carried, factor, remedy)

    def expect(self, factor: float) -> None:
        """Prepares for the `backward` of a loss that has been multiplied by `factor`."""
        self.collect()
        # Rescale the earlier gradients, which this `backward` may add to or leave as they are.
        self._prepare_for_backward(factor / self.scale.carried)
        self.scale = Scale(ScaledFor.THIS_TRAINER, factor, factor)

    def rescale_to(self, factor: float) -> None:
        """Rescales the gradients to `factor`, which those of the next `backward` will have.

        `scale.of_loss` stays as it is, so that an earlier overflow still lowers the loss scale.
        """
        if factor != self.scale.carried:
            self._prepare_for_backward(factor / self.scale.carried)
            self.scale = self.scale._replace(carried=factor)

    def watch_backward(self, factor: float) -> Callable[[], None]:
        """Call it before the `backward` of a loss that was scaled by `factor` for other Trainers.

        Call the result afterwards. If the pass reached our parameters, that records their scale.
        """
        earlier = self.collect()
        before, has_other_scale = self.scale, self._has_other_scale(factor)

        def finish() -> None:
            if not self.collect():
                # Give the earlier gradients back: another Trainer may share their parameters.
                mark_fresh(self.params, earlier.keys() & self.fresh.keys())
                self.fresh = {at: grads for at, grads in self.fresh.items() if at not in earlier}
            elif has_other_scale:
                remedy = "Give scale_loss a list of all the trainers that the loss reaches."
                raise _scale_changed(before.carried, factor, remedy)
            elif before != Scale(ScaledFor.THIS_TRAINER, factor, factor):
                self.scale = Scale(ScaledFor.OTHER_TRAINERS, factor, factor)

        return finish

    def _prepare_for_backward(self, factor: float) -> None:
        """Multiplies unapplied gradients by `factor`, in the arrays that `backward` adds to."""
        if self.fresh:
            self.float32.merge_edits()
            self.float32.multiply(factor)
            self.float32.write_back()
        self.float32.restore()
        if not (self.overflows is None or self.accumulates()):
            self.overflows = None
        self.is_unscaled = self.is_reduced = False

    def unscale(self) -> None:
        if self.is_unscaled:
            raise RuntimeError(
                "amp.unscale was called twice on the same gradients. Call it once, after the "
                "last backward and before step()."
            )
        self.float32.merge_edits()
        with autograd.pause():
            # Look for overflows now, because the program may clip them away before the step.
            for device, indices, grads in self._fresh_by_device(buffers.trainable(self.params)):
                sums = finite.squares(grads, self.contexts[device])
                flags = (sums.as_in_context(mx.cpu()) * 0).astype(FLOAT32)
                found = nd.scatter_nd(flags, nd.array([indices], mx.cpu()), shape=(self.width,))
                self.overflows = found if self.overflows is None else self.overflows + found
        self.float32.widen()
        self.float32.multiply(1 / self.scale.carried)
        self.float32.write_back()
        self.scale, self.is_unscaled = self.scale._replace(carried=1.0), True

    def zero_stale(self, indices: list[int]) -> None:
        """Zeroes these parameters' gradients on each device where `backward` did not write them."""
        for index in indices:
            for device, grad in enumerate(grads_of(self.params[index])):
                if (index, device) not in self.fresh:
                    grad[:] = 0

    def refuse_stale(self, trainable: list[int]) -> None:
        """Raises MXNet's error if `backward` has not written all gradients since the last step."""
        for index in trainable if len(self.fresh) < len(trainable) * len(self.contexts) else ():
            for device, ctx in enumerate(self.contexts):
                if (index, device) not in self.fresh:
                    raise UserWarning(
                        f"Gradient of Parameter `{self.params[index].name}` on context {ctx} has "
                        "not been updated by backward since last `step`. If the model is meant to "
                        "leave it out, call step with ignore_stale_grad=True."
                    )

    def to_apply(self, trainable: list[int]) -> list[DeviceGrads]:
        """Each device's new gradients. A reduced one is new on all devices if it was on any."""
        self.float32.merge_edits()
        if self.is_reduced and self.ranks_with_grad is None:
            trainable = sorted(self.written_indices().intersection(trainable))
        return self._fresh_by_device(trainable, all_are_fresh=self.is_reduced)

    def _fresh_by_device(self, among: list[int], all_are_fresh: bool = False) -> list[DeviceGrads]:
        work, is_fresh = [], self.fresh.__contains__
        for device in range(len(self.contexts)):
            flags = map(is_fresh, zip(among, repeat(device)))
            if indices := among if all_are_fresh else list(compress(among, flags)):
                grads = buffers.grads_on(device, self.params, indices)
                work.append(DeviceGrads(device, indices, grads))
        return work


def _scale_changed(old: float, new: float, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"the loss scale changed from {old:g} to {new:g} in the middle of gradient "
        f"accumulation, before step(). {remedy}"
    )
