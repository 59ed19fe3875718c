"""Translates the optimizers that have a native kernel into its terms."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mxnet import nd

from .._mxnet.optimizers import advance
from .._native import loader
from .._native.fused_step import MAX_STATES, FusedStep, Row, Rule, Settings, limit
from ._state import Update, settle


class Kernel(NamedTuple):
    rule: Rule
    state_count: int
    #: The members of `Settings` that the rule reads, beyond rescaling and clipping.
    settings: dict[str, float]


def _momentum(rule: Rule, optimizer: Any, **settings: float) -> Kernel | None:
    if optimizer.momentum < 0:
        return None
    return Kernel(rule, int(optimizer.momentum > 0), {"momentum": optimizer.momentum, **settings})


def _moments(rule: Rule, optimizer: Any, **settings: float) -> Kernel:
    shared = {name: getattr(optimizer, name) for name in ("beta1", "beta2", "epsilon")}
    return Kernel(rule, 2, shared | settings)


def _rmsprop(optimizer: Any) -> Kernel:
    settings = {
        "beta2": optimizer.gamma1,
        "momentum": optimizer.gamma2,
        "epsilon": optimizer.epsilon,
        "clip_weights": limit(optimizer.clip_weights),
    }
    if optimizer.centered:
        return Kernel(Rule.CENTERED_RMSPROP, 3, settings)
    return Kernel(Rule.RMSPROP, 1, settings)


KERNELS: dict[str, Callable[[Any], Kernel | None]] = {
    "SGD": lambda o: _momentum(Rule.SGD, o),
    "ccSGD": lambda o: _momentum(Rule.SGD, o),
    "NAG": lambda o: _momentum(Rule.NAG, o),
    "LARS": lambda o: _momentum(Rule.LARS, o, eta=o.eta, epsilon=o.eps),
    "Adam": lambda o: _moments(Rule.ADAM, o),
    "AdamW": lambda o: _moments(Rule.ADAMW, o),
    "LAMB": lambda o: _moments(
        Rule.LAMB, o, lower_bound=limit(o.lower_bound, 0), upper_bound=limit(o.upper_bound)
    ),
    "RMSProp": _rmsprop,
}

_PADDING = (0,) * MAX_STATES
_UNFIT = (0, 0, 0, *_PADDING)


def _row(update: Update) -> Row:
    _, weight, grad, state = update
    master, inner = state.master, state.inner
    arrays = () if inner is None else (inner,) if isinstance(inner, nd.NDArray) else inner
    try:
        states = [array.handle.value for array in arrays]
    except (AttributeError, TypeError):
        return _UNFIT
    if len(states) > MAX_STATES:
        return _UNFIT
    master = 0 if master is None else master.handle.value
    return (weight.handle.value, grad.handle.value, master, *states, *_PADDING[len(states) :])


def _is_layerwise(optimizer: Any, index: Any) -> bool:
    return not optimizer.idx2name.get(index, str(index)).endswith(("gamma", "beta", "bias"))


def _push(optimizer: Any, kernel: Kernel, step: FusedStep, indices: Sequence[Any]) -> None:
    rule = kernel.rule
    lrs, wds, counts = advance(optimizer, indices)
    settings = Settings(
        rule, optimizer.rescale_grad, limit(optimizer.clip_gradient), **kernel.settings
    )
    gains = layerwise = [1.0] * len(indices)
    floors = [settings.epsilon] * len(indices)
    if rule in (Rule.ADAM, Rule.ADAMW) or (rule == Rule.LAMB and optimizer.bias_correction):
        roots = {t: math.sqrt(1 - optimizer.beta2**t) for t in set(counts)}
        gains = [roots[t] / (1 - optimizer.beta1**t) for t in counts]
        # MXNet's Adam adds epsilon before it corrects the variance, and the others after.
        if rule != Rule.ADAM:
            floors = [optimizer.epsilon * roots[t] for t in counts]
    elif rule == Rule.LARS:
        layerwise = [_is_layerwise(optimizer, index) for index in indices]
        if optimizer.momentum_correction and optimizer.last_lr != 0:
            settings.momentum *= optimizer.cur_lr / optimizer.last_lr
    step.push(settings, [lrs, wds, gains, floors, layerwise])


def update_fused(optimizer: Any, updates: list[Update], needs_master: bool) -> list[Update]:
    """Makes the updates that the native core can take, in one engine call.

    Returns the others, which it has settled before it wrote anything.
    """
    kernel = KERNELS[type(optimizer).__name__](optimizer)
    library = loader.library()
    if kernel is None or library is None:
        for update in updates:
            settle(update, needs_master)
        return updates

    def select() -> tuple[FusedStep, list[bool]]:
        step = FusedStep(library, [_row(update) for update in updates])
        return step, step.keep_fitting(kernel.state_count, needs_master)

    step, fits = select()
    if not all(fits):
        for update, fit in zip(updates, fits, strict=True):
            if not fit:
                settle(update, needs_master)
        step, fits = select()
    if any(fits):
        indices = [update.key for update, fit in zip(updates, fits, strict=True) if fit]
        _push(optimizer, kernel, step, indices)
    return [update for update, fit in zip(updates, fits, strict=True) if not fit]
