"""Float32 master weights for any optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from .._dtypes import HALVES
from .._mxnet.arrays import dtype_of, is_gpu
from .._mxnet.optimizers import begin_call
from .._policy.levels import active_policy
from .._runtime.half_parameters import copy_as
from .._warnings import warn_once
from . import _gpu
from ._fused import KERNELS, update_fused
from ._state import State, Update, classic, refresh_master, round_into, settle, widened
from ._stock_states import adopt, blank_state, users_method

_METHODS = ("create_state_multi_precision", "update_multi_precision")
# One writes to the gradient, and the other keeps it for a later step.
_OWN_THEIR_GRADIENT = (mx.optimizer.AdaDelta, mx.optimizer.LBSGD)
# Stock's Updater hands over this many tensors in a call. It is the most that stock SGD can take.
_TENSORS_PER_CALL = 60

#: The classes of this package. A subclass of one may compute anything, so it is never fused.
BUILT_IN: set[type] = set()
#: The class that `with_masters` gives to an instance of each class.
SUBCLASSES: dict[type, type] = {}


class MultiPrecisionMixin:
    """Gives an `mx.optimizer.Optimizer` float32 masters for float16 and bfloat16 weights.

    Name it as a base beside the optimizer's own, and write `create_state` and `update` for float32.
    Masters are kept when the optimizer is given `multi_precision=True`, and at opt level O2.

    Example:
        class SignDescent(MultiPrecisionMixin, mx.optimizer.Optimizer):
            def update(self, index, weight, grad, state):
                weight -= self.learning_rate * grad.sign()

        trainer = gluon_mp.Trainer(params, SignDescent(multi_precision=True))
    """

    _gradient_factor = 1.0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Named after the optimizer among the bases, the mixin would otherwise do nothing.
        for name in _METHODS:
            if not issubclass(next(c for c in cls.__mro__ if name in vars(c)), MultiPrecisionMixin):
                setattr(cls, name, getattr(MultiPrecisionMixin, name))

    def create_state_multi_precision(self: Any, index: Any, weight: nd.NDArray) -> State:
        """A `master`, which is float32 or None, and the `inner` state of a float32 weight."""
        wide = widened(weight)
        inner = blank_state(self, index, wide)
        if dtype_of(weight) not in HALVES:
            return State(None, inner)
        if _keeps_masters(self):
            return State(wide, inner)
        policy = active_policy()
        if policy is None or policy.parameter_dtype not in HALVES:
            warn_once(
                "16-bit weights are updated without float32 masters, so small updates are lost. "
                "Pass multi_precision=True to the optimizer."
            )
        return State(None, inner)

    def update_multi_precision(self: Any, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Updates one weight, or a list of them, in float32 and rounds the result once.

        The dtypes of weights and gradients may be mixed. No gradient is changed.
        """
        updates = _updates(self, index, weight, grad, state)
        if not updates:
            return
        device, masters = updates[0].weight.context, _keeps_masters(self)
        before_each = begin_call(self, [update.key for update in updates], device)
        if _is_fused(self) and not is_gpu(device):
            updates = update_fused(self, updates, masters)
        else:
            for update in updates:
                settle(update, masters)
        if not updates:
            return
        with autograd.pause():
            if _is_fused(self) and is_gpu(device):
                updates = _gpu.update_in_groups(self, updates, before_each)
            _update_portably(self, updates, before_each)


def _keeps_masters(optimizer: Any) -> bool:
    policy = active_policy()
    return bool(optimizer.multi_precision or (policy and policy.master_weights))


def _is_fused(optimizer: Any) -> bool:
    return type(optimizer) in BUILT_IN and type(optimizer).__name__ in KERNELS


def _updates(optimizer: Any, indices: Any, weights: Any, grads: Any, states: Any) -> list[Update]:
    if not isinstance(indices, list | tuple):
        indices, weights, grads, states = [indices], [weights], [grads], [states]
    if not len(indices) == len(weights) == len(grads) == len(states):
        raise ValueError(
            f"update_multi_precision needs one weight, gradient and state for each of its "
            f"{len(indices)} indices, but got {len(weights)}, {len(grads)} and {len(states)}"
        )
    updates = []
    for index, weight, grad, state in zip(indices, weights, grads, states, strict=True):
        if not (isinstance(weight, nd.NDArray) and isinstance(grad, nd.NDArray)):
            raise TypeError(
                f"weight {index!r} and its gradient must be NDArrays, "
                f"not {type(weight).__name__} and {type(grad).__name__}"
            )
        if not isinstance(state, State):
            state = adopt(optimizer, index, weight, state)
        updates.append(Update(index, weight, grad, state))
    return updates


def _update_portably(
    optimizer: Any, updates: list[Update], before_each: Callable[[], None]
) -> None:
    """Widens, runs the optimizer's own float32 update, and rounds."""
    users = users_method(optimizer, "update_multi_precision")
    # An optimizer that asks Updater for lists may take nothing else. Stock's take single items too,
    # and the `update` of their subclasses is written for those.
    is_stock_kind = isinstance(optimizer, mx.optimizer.SGD | mx.optimizer.LARS | mx.optimizer.LAMB)
    takes_single = type(optimizer) in BUILT_IN or (is_stock_kind and users is None)
    size = 0 if takes_single else getattr(optimizer, "aggregate_num", 0)
    shares_gradient = type(optimizer) in BUILT_IN and not isinstance(optimizer, _OWN_THEIR_GRADIENT)

    def in_float32(update: Update) -> tuple[Any, nd.NDArray, nd.NDArray, Any]:
        index, weight, grad, state = update
        if state.master is not None:
            refresh_master(state.master, classic(weight))
        wide = widened(weight) if state.master is None else state.master
        grad = classic(grad)
        if not (shares_gradient and dtype_of(grad) == dtype_of(wide)):
            grad = copy_as(grad, dtype_of(wide))
        if optimizer._gradient_factor != 1:
            grad *= optimizer._gradient_factor
        return index, wide, grad, state.inner

    for start in range(0, len(updates), size or 1):
        part = updates[start : start + (size or 1)]
        calls = [in_float32(update) for update in part]
        before_each()
        (users or optimizer.update)(*(map(list, zip(*calls, strict=True)) if size else calls[0]))
        for (_, weight, _, _), (_, wide, _, _) in zip(part, calls, strict=True):
            if dtype_of(weight) in HALVES:
                round_into(classic(weight), wide)


@contextmanager
def scaling_gradients(optimizer: Any, factor: float) -> Iterator[None]:
    """A scope in which `optimizer` acts as if each gradient had been multiplied by `factor`.

    `rescale_grad` does that for free, but LBSGD reads and sums gradients before it applies it, and
    a user's optimizer may do anything.
    """
    is_free = type(optimizer) in BUILT_IN and not isinstance(optimizer, mx.optimizer.LBSGD)
    name = "rescale_grad" if is_free else "_gradient_factor"
    before = getattr(optimizer, name)
    setattr(optimizer, name, before * factor)
    try:
        yield
    finally:
        setattr(optimizer, name, before)


def ask_for_lists(optimizer: Any) -> None:
    """Makes stock's Updater call a fused optimizer with many tensors at a time."""
    # LARS and LAMB already do, and their stock methods give the number a meaning of their own.
    if _is_fused(optimizer) and not isinstance(optimizer, mx.optimizer.LARS | mx.optimizer.LAMB):
        optimizer._stock_aggregate_num = optimizer.aggregate_num
        optimizer.aggregate_num = _TENSORS_PER_CALL


def _subclass_of(base: type) -> type:
    if base not in SUBCLASSES:

        def reduce(self: Any, protocol: int) -> Any:
            return _unpickle, (base,), self.__getstate__()

        # A class that is made here has no importable name, so a pickle names its base.
        members = {"__reduce_ex__": reduce, "__module__": __name__, "__doc__": base.__doc__}
        SUBCLASSES[base] = type(base.__name__, (MultiPrecisionMixin, base), members)
    return SUBCLASSES[base]


def _unpickle(base: type) -> Any:
    return object.__new__(_subclass_of(base))


def with_masters(optimizer: mx.optimizer.Optimizer) -> Any:
    """Gives `optimizer` the mixin in place, so that its owner still controls it, and returns it."""
    if isinstance(optimizer, MultiPrecisionMixin):
        return optimizer
    if not isinstance(optimizer, mx.optimizer.Optimizer):
        raise TypeError(f"expected an instance of mx.optimizer.Optimizer, but got {optimizer!r}")
    optimizer.__class__ = _subclass_of(type(optimizer))
    ask_for_lists(optimizer)
    return optimizer
