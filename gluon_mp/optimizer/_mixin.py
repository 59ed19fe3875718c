"""The mixin that gives any MXNet optimizer float32 master weights and compact states."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from .._arrays.casts import astype
from .._dtypes import FLOAT32, HALVES
from .._mxnet.arrays import dtype_of, is_gpu
from .._mxnet.optimizers import begin_call
from .._runtime.scope import active_policy
from .._warnings import warn_once
from . import _gpu
from . import _storage as storing
from ._fused import repeat_fused, update_fused
from ._state import State, Update, as_nd, in_float32
from ._stock_states import adopt, blank_state, users_method
from ._traits import Traits, traits_of

_METHODS = ("create_state_multi_precision", "update_multi_precision")
# These need their own copy of a gradient: AdaDelta modifies it, and LBSGD keeps it for later steps.
_OWN_THEIR_GRADIENT = (mx.optimizer.AdaDelta, mx.optimizer.LBSGD)
# How many tensors we ask MXNet's Updater to pass in one call. MXNet's SGD takes no more than this.
_TENSORS_PER_CALL = 60


class MultiPrecisionMixin:
    """Gives an `mx.optimizer.Optimizer` float32 master copies of float16 and bfloat16 weights.

    Name it as a base beside the optimizer's own, and write `create_state` and `update` for float32.
    Masters are kept when the optimizer is given `multi_precision=True`, and at opt level O2.

    Args:
        master: What is stored beside a 16-bit weight: "float32", a 4-byte copy; "split", the 2
            bytes that bfloat16 lacks; "compact", 1 more byte; or "stochastic", nothing, with
            stochastic rounding. The last three run only on a CPU, and imply `multi_precision`.
        state_dtype: How the moments of a known optimizer are stored: "float32", "bfloat16" or
            "int8". Tensors of fewer than 4,096 elements keep float32.

    Example:
        class SignDescent(MultiPrecisionMixin, mx.optimizer.Optimizer):
            def update(self, index, weight, grad, state):
                weight -= self.learning_rate * grad.sign()

        trainer = gluon_mp.Trainer(params, SignDescent(master="compact"))
    """

    #: Multiplies each gradient before `update`. `scaling_gradients` sets it.
    _gradient_factor = 1.0
    #: The `master` and `state_dtype` arguments, or None if both are float32.
    _storage: storing.Storage | None = None
    #: The class without the mixin that this one extends. `with_masters` converts its instances.
    _stands_for: type | None = None
    #: None for a user's class or subclass, whose `update` may do anything.
    _traits: Traits | None = None

    def __init_subclass__(cls: Any, stands_for: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._stands_for, cls._traits = stands_for, stands_for and traits_of(stands_for)
        # If the mixin is listed after the optimizer among the bases, the optimizer's methods would
        # hide its own. So copy the mixin's methods into the class.
        for name in _METHODS:
            if not issubclass(next(c for c in cls.__mro__ if name in vars(c)), MultiPrecisionMixin):
                setattr(cls, name, getattr(MultiPrecisionMixin, name))
        if MultiPrecisionMixin in cls.__bases__[1:]:
            cls.__init__ = _taking_storage(cls.__init__)

    def __init__(
        self, *args: Any, master: str = FLOAT32, state_dtype: Any = FLOAT32, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        storing.set_storage(self, master, state_dtype)
        _ask_for_lists(self)

    def _per_tensor_settings(self, indices: Sequence[Any], counts: list[int]) -> dict[str, Any]:
        """Lists of values, by name, that the fused kernel reads beside "lr", "wd" and "count"."""
        return {}

    def create_state_multi_precision(self: Any, index: Any, weight: nd.NDArray) -> State:
        """Creates the state that `update_multi_precision` needs for one weight.

        Args:
            index: The key that identifies the weight in later calls.
            weight: An array of any floating dtype.

        Returns:
            An object whose `master` is a float32 array or None, and whose `inner` is the state of
            a float32 weight. A part that `master=` or `state_dtype=` packs is an opaque object.

        Example:
            state = optimizer.create_state_multi_precision(0, weight)
        """
        storage, is_half = self._storage, dtype_of(weight) in HALVES
        if is_half and not keeps_masters(self):
            _warn_of_lost_updates()
        if storage is None:
            wide = in_float32(weight)
            master = wide if is_half and keeps_masters(self) else None
            return State(master, blank_state(self, index, wide))
        storing.refuse_impossible(storage, weight)
        state = State(None, storing.blank_moments(self, index, weight))
        storing.fit_state(self, Update(index, weight, weight, state), keeps_masters(self))
        return state

    def update_multi_precision(self: Any, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Updates one weight, or a list of them, in float32 and rounds the result once.

        Args:
            index: What `create_state_multi_precision` was given. If it is a list, so are the rest.
            weight: The array to update. Dtypes may be mixed.
            grad: Its gradient, in any floating dtype, dense or row-sparse. It is not changed.
            state: The result of `create_state_multi_precision`, or a stock optimizer's state.

        Example:
            optimizer.update_multi_precision(0, weight, grad, state)
        """
        masters = keeps_masters(self)
        if isinstance(weight, list) and repeat_fused(self, index, weight, grad, state, masters):
            return
        updates = _updates(self, index, weight, grad, state)
        if not updates:
            return
        device = updates[0].weight.context
        before_each = begin_call(self, [update.name for update in updates], device)
        kernel = self._traits and self._traits.kernel
        updates = update_fused(self, None if is_gpu(device) else kernel, updates, masters)
        if not updates:
            return
        with autograd.pause():
            if kernel and is_gpu(device):
                updates = _gpu.update_in_groups(self, kernel, updates, before_each)
            _update_portably(self, updates, before_each)


def _taking_storage(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def wrapper(
        self: Any, *args: Any, master: str = FLOAT32, state_dtype: Any = FLOAT32, **kwargs: Any
    ) -> None:
        construct(self, *args, **kwargs)
        storing.set_storage(self, master, state_dtype)

    return wrapper


def keeps_masters(optimizer: Any) -> bool:
    if optimizer.multi_precision or (optimizer._storage and optimizer._storage.master != FLOAT32):
        return True
    policy = active_policy()
    return policy is not None and policy.master_weights


def _warn_of_lost_updates() -> None:
    policy = active_policy()
    if policy is None or policy.parameter_dtype not in HALVES:
        warn_once(
            "16-bit weights are updated without float32 masters, so small updates are lost. "
            "Pass multi_precision=True to the optimizer.",
            "--opt-level O1 keeps the weights in float32, unless the program casts them itself",
        )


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
    """The path without a fused kernel: converts to float32, calls `update`, and stores back."""
    users = users_method(optimizer, "update_multi_precision")
    is_known = optimizer._traits is not None
    # A user's optimizer that sets `aggregate_num` may accept only lists of tensors. MXNet's own
    # also accept single tensors, and that is what their subclasses' `update` methods expect.
    extends_stock = isinstance(optimizer, mx.optimizer.SGD | mx.optimizer.LARS | mx.optimizer.LAMB)
    takes_single = users is None and (is_known or extends_stock)
    size = 0 if takes_single else getattr(optimizer, "aggregate_num", 0)
    shares_gradient = is_known and not isinstance(optimizer, _OWN_THEIR_GRADIENT)

    def arguments_of(update: Update) -> tuple[Any, nd.NDArray, nd.NDArray, Any]:
        index, weight, grad, state = update
        wide = storing.float32_weight(weight, state.master)
        grad = as_nd(grad)
        if not (shares_gradient and dtype_of(grad) == dtype_of(wide)):
            grad = astype(grad, dtype_of(wide))
        if optimizer._gradient_factor != 1:
            grad *= optimizer._gradient_factor
        return index, wide, grad, storing.float32_moments(state.inner)

    for start in range(0, len(updates), size or 1):
        part = updates[start : start + (size or 1)]
        keys = [storing.next_key(optimizer, update) for update in part]
        calls = [arguments_of(update) for update in part]
        before_each()
        (users or optimizer.update)(*(map(list, zip(*calls, strict=True)) if size else calls[0]))
        for update, key, (_, wide, _, moments) in zip(part, keys, calls, strict=True):
            storing.store(update, key, wide, moments)


@contextmanager
def scaling_gradients(optimizer: Any, factor: float) -> Iterator[None]:
    """A scope in which `optimizer` acts as if each gradient had been multiplied by `factor`.

    For most optimizers this changes `rescale_grad`, which costs nothing. LBSGD accumulates
    gradients before it rescales, and a user's optimizer may do anything, so they get multiplied
    copies.
    """
    is_free = optimizer._traits is not None and not isinstance(optimizer, mx.optimizer.LBSGD)
    name = "rescale_grad" if is_free else "_gradient_factor"
    before = getattr(optimizer, name)
    setattr(optimizer, name, before * factor)
    try:
        yield
    finally:
        setattr(optimizer, name, before)


def _ask_for_lists(optimizer: Any) -> None:
    """Sets `aggregate_num`, so that MXNet's Updater passes many tensors to each fused call."""
    # Keep the `aggregate_num` of LARS and LAMB, whose MXNet methods depend on it.
    is_free = not optimizer.aggregate_num or isinstance(optimizer, mx.optimizer.SGD)
    if optimizer._traits and optimizer._traits.kernel and is_free:
        optimizer._stock_aggregate_num = optimizer.aggregate_num
        optimizer.aggregate_num = _TENSORS_PER_CALL


def _subclass_of(base: Any) -> type:
    """The class that adds the mixin to `base`. It is created if there is none yet."""
    for known in base.__subclasses__():
        if vars(known).get("_stands_for") is base:
            return known

    def reduce(self: Any, protocol: int) -> Any:
        return _unpickle, (base,), self.__getstate__()

    # This new class cannot be imported by name, so pickles store its base and call `_unpickle`.
    members = {"__reduce_ex__": reduce, "__module__": __name__, "__doc__": base.__doc__}
    return type(base.__name__, (MultiPrecisionMixin, base), members, stands_for=base)


def _unpickle(base: type) -> Any:
    """Creates an empty optimizer of `base` with the mixin. Users' pickles name this function."""
    return object.__new__(_subclass_of(base))


def with_masters(optimizer: mx.optimizer.Optimizer) -> Any:
    """Adds the mixin to `optimizer` in place, so that references to it stay valid. Returns it."""
    if isinstance(optimizer, MultiPrecisionMixin):
        return optimizer
    if not isinstance(optimizer, mx.optimizer.Optimizer):
        raise TypeError(f"expected an instance of mx.optimizer.Optimizer, but got {optimizer!r}")
    optimizer.__class__ = _subclass_of(type(optimizer))
    _ask_for_lists(optimizer)
    return optimizer
