"""Chooses the dtypes of one operator call, from its definition and the user's policy.

The eager front end and the precision pass both decide here, so they always agree.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALVES, for_numpy
from .._ir.annotations import EXCLUDED
from .._ir.operators import Precision, definition
from .._policy.levels import Policy
from .recurrent import lengths_input

Attrs = Mapping[str, str]
SLOWER = "stock's float32 kernels are faster for so short a graph at this size"


@dataclass(frozen=True)
class Setting:
    """Everything that the choice of dtypes depends on, apart from the call itself."""

    #: None where AMP is off. Then only a Block's own 16-bit parameters lead to 16-bit work.
    policy: Policy | None
    #: False where casting is turned off: nothing is narrowed, and mixed inputs are widened.
    enabled: bool = True
    on_gpu: bool = False
    #: Whether a product of 16-bit operands can return its float32 accumulators unrounded.
    has_wide_sums: bool = True
    #: True for a graph that would be slower in 16 bits. Its products are left in float32.
    is_slower: bool = False

    @classmethod
    def on(cls, gpu: bool, policy: Policy | None, enabled: bool) -> "Setting":
        """The setting for a graph that runs in this process, on a GPU or a CPU."""
        return cls(policy, enabled, gpu, has_wide_sums=not gpu)


class Decision(NamedTuple):
    #: The dtype that each input is cast to.
    inputs: tuple[str, ...]
    #: The dtype that the operator computes in. Its floating results are then cast to `result`.
    compute: str
    result: str


def widest(dtypes: Iterable[str]) -> str:
    """The 16-bit dtype that all of `dtypes` are, or else float32."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 and distinct <= set(HALVES) else FLOAT32


def precision_of(op: str, attrs: Attrs, policy: Policy | None) -> Precision:
    """An operator's precision, after its attributes and the user's lists have been considered."""
    own = definition(op)
    if own.precision in (Precision.CAST, Precision.UNTOUCHED):
        return own.precision
    conditions = policy.conditional_fp32_ops if policy else ()
    is_listed = any(op == name and attrs.get(key) in values for name, key, values in conditions)
    if EXCLUDED in attrs or is_listed or (policy and op in policy.fp32_ops):
        return Precision.FP32
    if policy and op in policy.low_ops:
        return Precision.LOW
    is_unsafe = any(attrs.get(key) in values for key, values in own.float32_if.items())
    return Precision.FP32 if is_unsafe else own.precision


def why_float32(op: str, attrs: Attrs, setting: Setting) -> str:
    """Why an operator computes in float32 whatever its inputs are; empty if it does not."""
    policy, precision = setting.policy, precision_of(op, attrs, setting.policy)
    if not setting.enabled:
        return "keep_fp32, autocast(False) or a decorator has turned casting off"
    if setting.is_slower and precision is Precision.LOW:
        return SLOWER
    if precision in (Precision.FP32, Precision.NORM):
        own = precision_of(op, {k: v for k, v in attrs.items() if k != EXCLUDED}, None)
        is_users = precision is not own
        return "the user's lists name it" if is_users else "the operator table keeps it float32"
    if policy and not _holds_constants(op, attrs, policy.dtype):
        return f"{policy.dtype} cannot hold its constant"
    return ""


def decide(
    op: str, attrs: Attrs, dtypes: Sequence[str], setting: Setting, rank: int | None = None
) -> Decision:
    """The dtypes for a call whose inputs have `dtypes`, and whose first input has `rank` axes.

    Integers and float64 are never cast.
    """
    policy, never = setting.policy, definition(op).never_cast
    precision = precision_of(op, attrs, policy)
    # If all of the first operand is summed over, the product is a reduction such as a gradient's
    # norm, or it uses each weight only once. Neither gains from 16 bits.
    if (
        (summed_axes := definition(op).summed_axes)
        and rank is not None
        and rank <= summed_axes(attrs)
    ):
        precision = Precision.FP32
    if op == "RNN":  # on a CPU its states stay float32, while cuDNN needs them in the data's dtype
        never = {lengths_input(attrs.get("mode"))} if setting.on_gpu else {2, 3, 4}
    data = [dtype for i, dtype in enumerate(dtypes) if i not in never]
    compute = _compute_dtype(precision, data, setting)
    if compute in HALVES and not _holds_constants(op, attrs, compute):
        compute = FLOAT32
    if compute == BFLOAT16 and setting.on_gpu:
        raise ValueError(
            f"MXNet 1.9.1 has no bfloat16 operators on a GPU ({op} needs one). Use "
            "target_dtype='float16' there, or run on a CPU."
        )
    result, has_half_parameters = compute, not policy or policy.parameter_dtype in HALVES
    if precision is Precision.NORM and setting.enabled and has_half_parameters:
        result = widest(data[:1])
    if attrs.get("dtype") in HALVES and op != "Embedding":
        result = attrs["dtype"]
    inputs = tuple(
        dtype if dtype not in FLOATS else FLOAT32 if i in never else compute
        for i, dtype in enumerate(dtypes)
    )
    return Decision(inputs, compute, result)


def _holds_constants(op: str, attrs: Attrs, dtype: str) -> bool:
    """Whether `dtype` holds the operator's bounds exactly, and has the range for its scalar."""
    if keys := definition(op).bounds:
        bounds = np.array([float(attrs.get(key, 0)) for key in keys], np.float32)
        with np.errstate(over="ignore"):
            return bool((bounds.astype(for_numpy(dtype)) == bounds).all())
    size = abs(float(attrs.get("scalar", 0))) if dtype == FLOAT16 else 0
    return not size or 2.0**-14 <= size <= 65504  # float16's normal range, which -1e9 is outside


def _compute_dtype(precision: Precision, data: list[str], setting: Setting) -> str:
    if not data or any(dtype not in FLOATS for dtype in data):
        return FLOAT32
    if precision is Precision.LOW and setting.enabled and not setting.is_slower:
        return setting.policy.dtype if setting.policy else widest(set(data) - {FLOAT32})
    if precision is Precision.NEUTRAL:
        return data[0]
    return widest(data) if precision in (Precision.WIDEST, Precision.LOW) else FLOAT32


def in_fp32(attrs: Attrs) -> dict[str, str]:
    """A copy of an operator's attributes, in which a 16-bit `dtype` has become float32."""
    return {key: FLOAT32 if key == "dtype" and v in HALVES else v for key, v in attrs.items()}
