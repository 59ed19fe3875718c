"""Loss scalers: none, static and dynamic, behind one interface."""

import math
from numbers import Integral, Real
from typing import Any

# The factor multiplies a float32 loss, and its inverse float32 gradients.
_SMALLEST, _LARGEST = 2.0**-64, 2.0**64


def number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """`value` as a finite float within the bounds, or an error that names it."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and value < math.inf):
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}")
    return float(value)


def count(name: str, value: Any, low: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        raise ValueError(f"{name} must be a whole number of at least {low}, not {value!r}")
    return int(value)


class LossScaler:
    """A factor for the loss, and what becomes of it when gradients overflow."""

    _kind: str

    def __init__(self, scale: float, patience: int) -> None:
        self._scale = scale
        self._patience = count("patience", patience, 1)
        #: Steps in a row that made no use of a back-off, or the run since the scale last moved.
        self._bad_steps = self._good_steps = 0

    @property
    def loss_scale(self) -> float:
        """The factor for the next loss."""
        return self._scale

    def _update(self, finite: bool, used: float) -> bool:
        """Records a step whose loss was multiplied by `used`. False once patience has run out."""
        self._bad_steps = 0 if finite else self._bad_steps + 1
        return self._bad_steps < self._patience

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments that give this scaler."""
        return {"patience": self._patience}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({settings})"


class NoLossScaler(LossScaler):
    """Leaves the loss alone. Non-finite steps are skipped, and `patience` in a row raise."""

    _kind = "none"

    def __init__(self, *, patience: int = 20) -> None:
        super().__init__(1.0, patience)


class StaticLossScaler(LossScaler):
    """Multiplies the loss by `scale`. Non-finite steps are skipped; `patience` in a row raise."""

    _kind = "static"

    def __init__(self, scale: float, *, patience: int = 20) -> None:
        super().__init__(number("scale", scale, _SMALLEST, _LARGEST), patience)

    def _settings(self) -> dict[str, Any]:
        return {"scale": self._scale, **super()._settings()}


class DynamicLossScaler(LossScaler):
    """Keeps the scale as high as the gradients allow, between `min_scale` and `max_scale`.

    An overflow multiplies it by `backoff_factor`, and `growth_interval` finite steps in a row by
    `growth_factor`. `patience` overflows in a row at `min_scale` raise.
    """

    _kind = "dynamic"

    def __init__(
        self,
        init_scale: float = 2.0**16,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
        patience: int = 20,
    ) -> None:
        self._floor = number("min_scale", min_scale, _SMALLEST, _LARGEST)
        self._ceiling = number("max_scale", max_scale, self._floor, _LARGEST)
        self._growth = number("growth_factor", growth_factor, 1)
        self._backoff = number("backoff_factor", backoff_factor, 0, 1)
        if self._backoff in (0, 1):
            raise ValueError(f"backoff_factor must be above 0 and below 1, not {backoff_factor!r}")
        self._interval = count("growth_interval", growth_interval, 1)
        name = "init_scale, which lies between min_scale and max_scale,"
        super().__init__(number(name, init_scale, self._floor, self._ceiling), patience)

    def _update(self, finite: bool, used: float) -> bool:
        self._good_steps = self._good_steps + 1 if finite else 0
        if self._good_steps >= self._interval:
            self._scale, self._good_steps = min(self._scale * self._growth, self._ceiling), 0
        if not finite:
            # Counting from the factor used, trainers that share a loss or a scaler back off once.
            lowered = max(min(self._scale, used * self._backoff), self._floor)
            if lowered < self._scale:
                self._scale = lowered
                return True
        return super()._update(finite, used)

    def _settings(self) -> dict[str, Any]:
        return {
            "init_scale": self._scale,
            "growth_factor": self._growth,
            "backoff_factor": self._backoff,
            "growth_interval": self._interval,
            "min_scale": self._floor,
            "max_scale": self._ceiling,
            **super()._settings(),
        }


_KINDS: dict[str, Any] = {
    kind._kind: kind for kind in (NoLossScaler, StaticLossScaler, DynamicLossScaler)
}


def make_scaler(choice: Any) -> LossScaler:
    """The scaler that a scaler, "dynamic", "none" or a fixed factor stands for."""
    if isinstance(choice, LossScaler):
        return choice
    if isinstance(choice, str) and choice.strip().lower() in ("none", "dynamic"):
        return _KINDS[choice.strip().lower()]()
    try:
        return StaticLossScaler(float(choice) if isinstance(choice, str) else choice)
    except ValueError:
        raise ValueError(
            "loss_scaler must be 'dynamic', 'none', a positive number, or a DynamicLossScaler, "
            f"StaticLossScaler or NoLossScaler object, not {choice!r}"
        ) from None


def scaler_to_json(scaler: LossScaler) -> dict[str, Any]:
    return {
        "kind": scaler._kind,
        "settings": scaler._settings(),
        "good_steps": scaler._good_steps,
        "bad_steps": scaler._bad_steps,
    }


def scaler_from_json(saved: dict[str, Any]) -> LossScaler:
    scaler = _KINDS[saved["kind"]](**saved["settings"])
    scaler._good_steps = count("good_steps", saved["good_steps"], 0)
    scaler._bad_steps = count("bad_steps", saved["bad_steps"], 0)
    return scaler


def resume_scaler(scaler: LossScaler, saved: LossScaler) -> None:
    """Continues from `saved` in place, as far as `scaler` is of a kind that can."""
    if scaler._kind == saved._kind:
        vars(scaler).update(vars(saved))
    elif isinstance(scaler, DynamicLossScaler) and isinstance(saved, StaticLossScaler):
        scaler._scale = min(max(saved.loss_scale, scaler._floor), scaler._ceiling)
