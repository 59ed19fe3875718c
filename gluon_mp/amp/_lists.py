"""The operator table, in the lists that `mxnet.contrib.amp` has."""

from typing import Any

from .._policy import table
from .._policy.levels import make_policy
from .._policy.table import Kind


def _of_kinds(target_dtype: Any, *kinds: Kind) -> list[str]:
    make_policy(target_dtype)  # checks the dtype; both have the same table
    return sorted(op for op, kind in table.KINDS.items() if kind in kinds)


def list_lp16_ops(target_dtype: Any) -> list[str]:
    """The operators that run in 16 bits."""
    return _of_kinds(target_dtype, Kind.LOW)


def list_fp32_ops(target_dtype: Any) -> list[str]:
    """The operators that run in float32."""
    return _of_kinds(target_dtype, Kind.FP32, Kind.NORM)


def list_lp16_fp32_ops(target_dtype: Any) -> list[str]:
    """The operators that run in whichever dtype they are given."""
    return _of_kinds(target_dtype, Kind.NEUTRAL, Kind.CAST, Kind.UNTOUCHED)


def list_widest_type_cast(target_dtype: Any) -> list[str]:
    """The operators whose inputs are cast to the widest among them."""
    return _of_kinds(target_dtype, Kind.WIDEST)


def list_conditional_fp32_ops(target_dtype: Any) -> list[tuple[str, str, list[str]]]:
    """(operator, attribute, values) for which an operator runs in float32."""
    make_policy(target_dtype)
    return sorted((op, key, list(values)) for op, key, values in table.CONDITIONAL_FP32)


def list_loss_output_functions(target_dtype: Any) -> list[str]:
    """The operators that start a gradient of their own, which `scale_loss` scales too."""
    make_policy(target_dtype)
    return sorted(table.LOSS_HEADS)


def list_lp16_use_fp32_params(target_dtype: Any) -> dict[str, list[str]]:
    """The inputs, by position, of operators on 16-bit data. The named ones stay float32."""
    make_policy(target_dtype)
    names = ["", "gamma", "beta", "moving_mean", "moving_var"]
    return {op: list(names) for op in sorted(table.BATCH_NORMS)}
