"""Automatic mixed precision. A drop-in for `mxnet.contrib.amp`."""

from .._export.conversion import (
    convert_bucketing_module,
    convert_hybrid_block,
    convert_model,
    convert_symbol,
)
from .._inspect.diagnosis import diagnose
from .._inspect.explanation import explain
from .._inspect.verification import verify
from . import lists
from ._functions import autocast, float_function, half_function, promote_function
from ._lists import (
    list_conditional_fp32_ops,
    list_fp32_ops,
    list_loss_output_functions,
    list_lp16_fp32_ops,
    list_lp16_ops,
    list_lp16_use_fp32_params,
    list_widest_type_cast,
)
from ._scaling import init_trainer, scale_loss, unscale
from ._setup import init, keep_fp32, prepare, reset

__all__ = [
    "autocast",
    "convert_bucketing_module",
    "convert_hybrid_block",
    "convert_model",
    "convert_symbol",
    "diagnose",
    "explain",
    "float_function",
    "half_function",
    "init",
    "init_trainer",
    "keep_fp32",
    "list_conditional_fp32_ops",
    "list_fp32_ops",
    "list_loss_output_functions",
    "list_lp16_fp32_ops",
    "list_lp16_ops",
    "list_lp16_use_fp32_params",
    "list_widest_type_cast",
    "lists",
    "prepare",
    "promote_function",
    "reset",
    "scale_loss",
    "unscale",
    "verify",
]
