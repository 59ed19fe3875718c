"""What has happened to a trainer's gradients since its last step."""

from collections.abc import Callable
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from .._dtypes import FLOAT32, HALVES
from .._mxnet.arrays import dtype_of, invoke
from .._mxnet.buffers import (
    grads_of,
    mark_fresh,
    parameter_dtype,
    show_grads,
    take_fresh,
    trainable,
)
from .._runtime.casts import convert
from .._runtime.half_parameters import copy_as
from . import survey
from .parts import Parts


class _StandIn(NamedTuple):
    """A float32 array that takes the place of a 16-bit gradient until the step."""

    wide: nd.NDArray
    original: nd.NDArray
    #: `original` as it was handed to the user, if it was.
    handed: nd.NDArray | None = None


class Gradients:
    """Knows which gradients are new, the factor that they carry, and whether they are summed."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._params = parts.params
        #: A place for each parameter in a row of votes, whose last row needs three.
        self._width = max(3, len(self._params))
        self._stand_ins: dict[int, list[_StandIn]] = {}
        self._undo: list[Callable[[], None]] = []
        self.clear()

    def clear(self) -> None:
        self._put_back()
        #: The (parameter, device) positions that `backward` has written.
        self.fresh: set[tuple[int, int]] = set()
        #: The factor that they carry, or None if no scaled loss made them.
        self.scale: float | None = None
        #: The factor of their loss, which `unscale` does not forget.
        self.loss_scale: float | None = None
        self.unscaled = self.reduced = self._borrowed = False
        #: By parameter: not finite where a gradient was not when `unscale` looked.
        self.overflows: nd.NDArray | None = None
        #: By parameter: how many ranks have a new gradient.
        self.voters: nd.NDArray | None = None

    def trainable(self) -> list[int]:
        return trainable(self._params)

    def accumulates(self) -> bool:
        return any(param.grad_req == "add" for param in self._params)

    def collect(self) -> set[tuple[int, int]]:
        """Takes note of any `backward` since the last call, and returns what it wrote."""
        written = take_fresh(self._params)
        if written:
            self._reopen(1.0)
            self.fresh |= written
            if self._borrowed:
                self.scale, self.loss_scale, self._borrowed = None, None, False
        return written

    def hand_back(self) -> None:
        """Leaves the gradients for the stock trainer's step."""
        mark_fresh(self._params, self.fresh)
        self.clear()

    def refuse_change(self, factor: float) -> None:
        if self.scale not in (None, factor) and not self._borrowed and self.accumulates():
            raise self._scale_changed(
                factor, "Step every trainer that shares the scaler or the loss before going on."
            )

    def expect(self, factor: float) -> None:
        """Prepares for the `backward` of a loss that has been multiplied by `factor`."""
        self.collect()
        # Gradients that this `backward` adds to, or does not reach, must carry the same factor.
        self._reopen(factor / (self.scale or 1.0))
        self.scale, self.loss_scale, self._borrowed = factor, factor, False

    def overhear(self, factor: float) -> Callable[[], None]:
        """Until its result is called, new gradients come from a loss scaled for other trainers."""
        earlier = self.collect()
        own = None if self._borrowed else self.scale

        def finish() -> None:
            if not self.collect():
                # They may be meant for another trainer of the same parameters.
                mark_fresh(self._params, earlier & self.fresh)
                self.fresh -= earlier
            elif own in (None, factor):
                self.scale, self.loss_scale, self._borrowed = factor, factor, own is None
            else:
                raise self._scale_changed(
                    factor, "Give scale_loss a list of all the trainers that the loss reaches."
                )

        return finish

    def _scale_changed(self, factor: float, remedy: str) -> RuntimeError:
        return RuntimeError(
            f"the loss scale changed from {self.scale:g} to {factor:g} in the middle of gradient "
            f"accumulation, before step(). {remedy}"
        )

    def _reopen(self, factor: float) -> None:
        """Readies gradients that no step has used for another `backward`."""
        if self.fresh:
            self.take_edits()
            if factor != 1:
                self._multiply(factor)
            self.hand_over()
        self._put_back()
        if not (self.overflows is None or self.accumulates()):
            self.overflows = None
        self.unscaled = self.reduced = False

    def unscale(self) -> None:
        if self.unscaled:
            raise RuntimeError(
                "amp.unscale was called twice on the same gradients. Call it once, after the "
                "last backward and before step()."
            )
        self.take_edits()
        with autograd.pause():
            # Clipping by value would hide an overflow from the step, so it is looked for now.
            for device, ctx in enumerate(self._parts.contexts):
                self._note_overflows(device, ctx)
        self._widen()
        if self.scale not in (None, 1):
            self._multiply(1 / self.scale)
        self.hand_over()
        self.scale, self.unscaled = None, True

    def _note_overflows(self, device: int, ctx: mx.Context) -> None:
        indices = [index for index in self.trainable() if (index, device) in self.fresh]
        if not indices:
            return
        sums = survey.squares([grads_of(self._params[index])[device] for index in indices], ctx)
        flags = (sums.as_in_context(mx.cpu()) * 0).astype(FLOAT32)
        found = nd.scatter_nd(flags, nd.array([indices], mx.cpu()), shape=(self._width,))
        self.overflows = found if self.overflows is None else self.overflows + found

    def reduce(self, known_scales: Callable[[], list[float]]) -> None:
        """Sums the new gradients over devices and ranks, in float32."""
        parts = self._parts
        if self.reduced or not parts.reduces:
            return
        self.take_edits()
        self._widen()
        written = {index for index, _ in self.fresh}
        for index in self.trainable():
            if index in written or parts.is_distributed:
                for device, grad in enumerate(grads_of(self._params[index])):
                    if (index, device) not in self.fresh:
                        grad[:] = 0
        votes = parts.reduce(self._votes(written) if parts.is_distributed else None)
        if votes is not None:
            self.overflows, self.voters = votes[0], votes[1]
            if not written:
                self._learn_scales(votes[2].asnumpy(), [1.0, *known_scales()])
        self.reduced = True

    def _votes(self, written: set[int]) -> nd.NDArray:
        """What the ranks cannot tell from the summed gradients, and must agree on."""
        rows = np.zeros((3, self._width), np.float32)
        if written:
            rows[1, list(written)] = 1
            # Logarithms, since a user may have told Horovod to send float16.
            rows[2, :3] = np.log2([2, self.scale or 1, self.loss_scale or 1])
        votes = nd.array(rows, mx.cpu())
        if self.overflows is not None:
            votes[0] = self.overflows.as_in_context(mx.cpu())
        return votes

    def _learn_scales(self, votes: np.ndarray, known: list[float]) -> None:
        """A rank without data has scaled no loss, but receives the others' scaled gradients."""
        if votes[0]:
            distances = np.abs(np.log2(known) - votes[1:3, None] / votes[0])
            scales = (known[at] for at in distances.argmin(axis=1))
            self.scale, self.loss_scale = (None if scale == 1 else scale for scale in scales)

    def _multiply(self, factor: float) -> None:
        self._widen()
        with autograd.pause():
            for index in self.trainable():
                for grad in grads_of(self._params[index]):
                    invoke("_mul_scalar", [grad], grad, scalar=factor)

    def _widen(self) -> None:
        """Puts float32 arrays in the place of 16-bit gradients, which cannot hold the results."""
        with autograd.pause():
            for index in self.trainable():
                param = self._params[index]
                if index not in self._stand_ins and parameter_dtype(param) in HALVES:
                    pairs = [_StandIn(copy_as(grad, FLOAT32), grad) for grad in grads_of(param)]
                    self._stand_ins[index] = pairs
                    self._undo.append(show_grads(param, [pair.wide for pair in pairs]))

    def hand_over(self) -> None:
        """Rounds the results into the 16-bit arrays too: the user may have kept hold of those."""
        if not self._stand_ins:
            return
        with autograd.pause():
            for pairs in self._stand_ins.values():
                for device, (wide, original, _) in enumerate(pairs):
                    rounded = copy_as(wide, dtype_of(original))
                    rounded.copyto(original)
                    pairs[device] = _StandIn(wide, original, rounded)

    def take_edits(self) -> None:
        """Takes over what was written to the 16-bit arrays since `hand_over`."""
        if not self._stand_ins:
            return
        with autograd.pause():
            for pairs in self._stand_ins.values():
                for device, (wide, original, handed) in enumerate(pairs):
                    if handed is not None and original.stype == "default":
                        now = convert(original, FLOAT32)
                        nd.where(now == convert(handed, FLOAT32), wide, now, out=wide)
                    pairs[device] = _StandIn(wide, original)

    def _put_back(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._stand_ins.clear()
