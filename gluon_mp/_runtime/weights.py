"""Hands arrays to operators, so that their gradients arrive whole and fast."""

from mxnet import autograd, nd

from .._dtypes import FLOAT32, HALVES
from .._mxnet.arrays import dtype_of, invoke
from .._warnings import warn_once
from .casts import cast_unguarded, guarded
from .known import known
from .state import runtime


def for_gradient(x: nd.NDArray, is_native: bool) -> nd.NDArray:
    """What to give a compiled graph, while recording, for an array that wants a gradient.

    MXNet sums the gradients of an array that is used twice in that array's dtype, with a kernel
    that takes 280 ns an element for bfloat16 on a CPU without AVX-512. So the uses of a shared
    16-bit weight go through one float32 copy.
    """
    _note_use()
    entry = known(x)
    if entry is None or not entry.is_direct:
        return guarded(x)
    if entry.dtype in HALVES and is_native:
        used = runtime.thread.used_weights
        entry.is_shared |= id(x) in used
        used.add(id(x))
        if entry.is_shared:
            return cast_unguarded(cast_weight(x, FLOAT32, FLOAT32), entry.dtype)
    return x


def cast_weight(weight: nd.NDArray, dtype: str, stored_as: str) -> nd.NDArray:
    """A weight, rounded to `dtype` and stored as `stored_as`, once until any array is written."""
    if dtype_of(weight) == dtype == stored_as:
        return weight
    copies = runtime.thread.weight_copies
    key = (id(weight), dtype, stored_as, autograd.is_recording())
    if autograd.is_recording():
        _note_use()
        if not runtime.shares_copies:
            copies.pop(key, None)
        runtime.thread.copy_uses[key] = runtime.thread.copy_uses[key] * (key in copies) + 1
    if key not in copies:
        kept = guarded(weight)
        if dtype_of(kept) != stored_as:
            kept = cast_unguarded(kept, stored_as)
        if dtype not in (stored_as, dtype_of(weight)):
            # Rounding a detached copy leaves the gradient in fp32.
            rounded = cast_unguarded(cast_unguarded(weight.detach(), dtype), stored_as)
            kept = invoke("elemwise_add", [rounded, invoke("elemwise_sub", [kept, kept.detach()])])
        copies[key] = weight, kept  # holding the weight keeps its id its own
    return copies[key][1]


def _note_use() -> None:
    thread = runtime.thread
    if thread.is_after_backward:
        thread.is_after_backward = False
        thread.copy_uses.clear()


def before_backward(retains_graph: bool) -> None:
    """A backward pass frees the copies that it reaches, and so cuts their other uses off from the
    weight. A program that runs several over one recording gets a copy for each use from then on."""
    thread = runtime.thread
    if thread.is_after_backward and thread.copy_uses:
        runtime.shares_copies = False
        if max(thread.copy_uses.values()) > 1:
            warn_once(
                "a second backward pass over one recording misses the gradient of any 16-bit "
                "weight that it shares with the first. Later recordings are right. To avoid even "
                "this, give the first pass retain_graph=True, or add the losses up."
            )
    thread.is_after_backward |= not retains_graph
    end_pass()  # a step may follow, within the same recording


def forget_copies() -> None:
    runtime.thread.weight_copies.clear()


def end_pass() -> None:
    runtime.thread.used_weights.clear()
    forget_copies()
