"""Turns mixed precision on and off."""

from typing import Any

from .._policy.levels import make_policy, set_active_policy
from .._warnings import forget_warnings


def init(target_dtype: Any = "float16", layout_optimization: bool = False, **level: Any) -> None:
    set_active_policy(make_policy(target_dtype, channels_last=layout_optimization, **level))


def reset() -> None:
    set_active_policy(None)
    forget_warnings()
