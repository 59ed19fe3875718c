"""Hands eager arrays to operators, so that their gradients come back whole and fast.

MXNet sums the gradients of an array that is used twice in that array's dtype, with a kernel that
takes 280 ns an element for bfloat16 on a CPU without AVX-512. So a second use of a 16-bit result
goes through a tap (see views.cc), and a 16-bit weight that is used twice through one fp32 copy.
"""

import functools
import sys
import threading
from dataclasses import dataclass

from mxnet import autograd, nd

from .._dtypes import FLOAT32, HALVES
from .._mxnet import parameters
from .._mxnet.arrays import History, dtype_of, history_of, invoke
from .._native import program
from .casts import cast_unguarded, cast_with_ticket, guarded, is_native


@dataclass
class _Result:
    array: nd.NDArray  # held, so that its id stays its own
    ticket: nd.NDArray
    is_used: bool = False


class _Pass(threading.local):
    """What is remembered until a backward pass, or the end of the recording or the forward pass."""

    def __init__(self) -> None:
        self.results: dict[int, _Result] = {}
        self.used_weights: set[int] = set()
        self.weight_casts: dict[tuple[int, str, str, bool], tuple[nd.NDArray, nd.NDArray]] = {}


_pass = _Pass()


def end_pass() -> None:
    _pass.results.clear()
    _pass.used_weights.clear()
    forget_weight_casts()


def forget_unreachable() -> None:
    """Lets go of results that nothing else holds, for a recording that never ends."""
    if _pass.results:
        # An NDArray cannot be weakly referenced. Two references are the table's and the call's.
        _pass.results = {key: r for key, r in _pass.results.items() if sys.getrefcount(r.array) > 2}


def forget_weight_casts() -> None:
    _pass.weight_casts.clear()


def parameter_of(x: nd.NDArray) -> parameters.Tracked | None:
    return parameters.tracked(x, program.core)


def wants_gradient(x: nd.NDArray) -> bool:
    """For use while recording."""
    parameter = parameter_of(x)
    if parameter:
        return parameter.wants_gradient
    return history_of(x) is not History.CONSTANT


def keep_ticket(array: nd.NDArray, ticket: nd.NDArray) -> nd.NDArray:
    _pass.results[id(array)] = _Result(array, ticket)
    return array


@functools.cache
def _tap_program(dtype: str) -> dict[str, str]:
    tap = program.Instruction("tap", "tap", dtype, [0, 1], {})
    return program.operator_attrs([tap], input_count=2, outputs=[2], trainable=[1])


def use(x: nd.NDArray) -> nd.NDArray:
    """What to give the native core, while recording, for an array that wants a gradient."""
    result = _pass.results.get(id(x))
    if result and history_of(x) is History.COMPUTED:  # `attach_grad` cuts it from its producer
        if not result.is_used:
            result.is_used = True
            return x
        return invoke(program.OPERATOR, [x.detach(), result.ticket], **_tap_program(dtype_of(x)))
    parameter = parameter_of(x)
    if parameter is None:
        return guarded(x)
    if dtype_of(x) in HALVES:
        parameter.is_shared |= id(x) in _pass.used_weights
        _pass.used_weights.add(id(x))
    if not parameter.is_shared:
        return x
    return cast_unguarded(cast_weight(x, FLOAT32, FLOAT32), dtype_of(x))


def cast_weight(weight: nd.NDArray, dtype: str, stored_as: str) -> nd.NDArray:
    """A Parameter's array, rounded to `dtype` and stored as `stored_as`, once in a pass."""
    if dtype_of(weight) == dtype == stored_as:
        return weight
    key = (id(weight), dtype, stored_as, autograd.is_recording())
    _, kept = _pass.weight_casts.get(key, (None, None))
    if kept is None:
        kept = weight if is_native(weight) else guarded(weight)
        if dtype_of(kept) != stored_as:
            kept = cast_unguarded(kept, stored_as)
        if dtype not in (stored_as, dtype_of(weight)):
            # Rounding a detached copy leaves the gradient in fp32.
            rounded = cast_unguarded(cast_unguarded(weight.detach(), dtype), stored_as)
            kept = invoke("elemwise_add", [rounded, invoke("elemwise_sub", [kept, kept.detach()])])
        _pass.weight_casts[key] = weight, kept
    return kept


def cast(x: nd.NDArray, dtype: str) -> nd.NDArray:
    """A floating array in another floating dtype."""
    if dtype_of(x) == dtype:
        return x
    if not is_native(x):
        return cast_unguarded(guarded(x), dtype)
    if not (autograd.is_recording() and wants_gradient(x)):
        return cast_unguarded(x, dtype)
    if dtype in HALVES:
        return keep_ticket(*cast_with_ticket(use(x), dtype))
    return cast_unguarded(use(x), dtype)


def adopt(x: nd.NDArray) -> nd.NDArray:
    """A recorded 16-bit result of a compiled graph, as one that can be tapped."""
    dtype = dtype_of(x)
    return keep_ticket(*cast_with_ticket(x, dtype)) if dtype in HALVES else x


def widened(item: object) -> object:
    """A 16-bit array as fp32; anything else as it is."""
    if isinstance(item, nd.NDArray) and dtype_of(item) in HALVES:
        return cast(item, FLOAT32)
    return item
