"""Says which operators ran in 16 bits, why the others did not, and which flag would change that."""

from collections.abc import Iterator, Mapping
from typing import Any

from .._compiler.passes.keep_float32 import GUARDED
from .._mxnet.registry import registered_name
from .._ops import PRODUCTS
from .._runtime.frontends.executor_groups import TOO_SMALL
from .._runtime.launch import launch
from .._runtime.scope import active_policy


def operators_in_16_bits() -> list[str]:
    return sorted(launch.tally.get("", ()))


def lines(flags: Mapping[str, Any] | None) -> Iterator[str]:
    """A line for the 16-bit operators that this process has run, and one for each other reason.

    `flags` holds the arguments of `amp.init` that the command's flags gave. It is None if the
    program has replaced them by its own, so that no flag is a remedy.
    """
    policy, narrow = active_policy(), ", ".join(operators_in_16_bits())
    assert policy is not None
    remedy = " --fp32-ops NAME keeps one in float32." if narrow and flags else ""
    yield f"in {policy.dtype}: {narrow or 'nothing'}.{remedy}"
    flagged = {registered_name(op) for op in (flags or {}).get("fp32_ops", ())}
    for why, ops in sorted(launch.tally.items()):
        if why:
            remedy = f" {_remedy(why, ops, flagged)}" if flags else ""
            yield f"in float32, as {why}: {', '.join(sorted(ops))}.{remedy}"


def _remedy(why: str, ops: set[str], listed: set[str | None]) -> str:
    if why == GUARDED:
        return "That keeps the results right; --no-guard rounds these too."
    if ops <= listed:
        return "To undo that, leave them out of --fp32-ops."
    if "cannot hold" in why:
        return "That keeps the results right."
    if why == f"its executor {TOO_SMALL}":
        return "That is faster; --target-precision-ops FullyConnected forces 16 bits."
    if "executor" in why or "casting off" in why or "sparse" in why:
        return "The results are float32's."
    if products := sorted((ops & PRODUCTS).difference(listed)):
        return (
            f"--target-precision-ops {','.join(products)} forces 16 bits; check the results then."
        )
    return "That is intended, and needs no change."
