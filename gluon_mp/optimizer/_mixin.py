"""Float32 master weights for any optimizer."""

from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from .._dtypes import FLOAT32, HALVES
from .._mxnet.arrays import dtype_of
from ._state import State, copy_as, moved, refresh_master, round_into

SUBCLASSES: dict[type, type] = {}


class MultiPrecisionMixin:
    """Gives an `mx.optimizer.Optimizer` float32 masters for float16 and bfloat16 weights."""

    def create_state_multi_precision(self: Any, index: Any, weight: nd.NDArray) -> State:
        if dtype_of(weight) not in HALVES:
            return State(None, self.create_state(index, weight))
        with autograd.pause():
            wide = copy_as(weight, FLOAT32)
        return State(wide if self.multi_precision else None, self.create_state(index, wide))

    def update_multi_precision(self: Any, index: Any, weight: Any, grad: Any, state: Any) -> None:
        if not isinstance(index, list | tuple):
            index, weight, grad, state = [index], [weight], [grad], [state]
        for i, w, g, s in zip(index, weight, grad, state, strict=True):
            s.master, s.inner = moved((s.master, s.inner), w.context)
            if dtype_of(w) not in HALVES:
                self.update(i, w, copy_as(g, dtype_of(w)), s.inner)
                continue
            if s.master is not None:
                refresh_master(s.master, w)
            wide = copy_as(w, FLOAT32) if s.master is None else s.master
            self.update(i, wide, copy_as(g, FLOAT32), s.inner)
            round_into(w, wide)


def with_masters(optimizer: mx.optimizer.Optimizer) -> Any:
    """Gives `optimizer` the mixin in place, so that its owner still controls it, and returns it."""
    if not isinstance(optimizer, MultiPrecisionMixin):
        base = type(optimizer)
        if base not in SUBCLASSES:
            SUBCLASSES[base] = type(base.__name__, (MultiPrecisionMixin, base), {})
        optimizer.__class__ = SUBCLASSES[base]
    return optimizer
