"""Reads the operator table. Eager and hybridized code both decide their dtypes here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALVES, for_numpy
from .gpu_limits import lengths_input
from .levels import Policy
from .table import BATCH_NORMS, BOUNDS, CONDITIONAL_FP32, KINDS, NEVER_CAST, SCALAR_ARITHMETIC, Kind

#: On a node that its user has excluded from 16 bits.
EXCLUDED = "__amp_excluded__"
_FLOAT16_RANGE = (2.0**-14, 65504.0)


@dataclass(frozen=True)
class Setting:
    """Everything but the operator itself that a decision depends on."""

    #: None where AMP is off, and only a Block's own 16-bit parameters call for 16 bits.
    policy: Policy | None
    #: False where casting is turned off: nothing is narrowed, and mixed inputs are widened.
    enabled: bool = True
    on_gpu: bool = False
    #: Whether a product on 16-bit operands can give its float32 sums.
    has_wide_sums: bool = True

    @classmethod
    def on(cls, gpu: bool, policy: Policy | None, enabled: bool) -> "Setting":
        """For a graph that runs in this process."""
        return cls(policy, enabled, gpu, has_wide_sums=not gpu)


class Decision(NamedTuple):
    inputs: tuple[str, ...]
    #: The dtype that the operator computes on; its floating results are then cast to `result`.
    compute: str
    result: str


def widest(dtypes: Iterable[str]) -> str:
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 and distinct <= set(HALVES) else FLOAT32


def kind_of(op: str, attrs: Mapping[str, str], policy: Policy | None) -> Kind:
    kind = KINDS.get(op, Kind.FP32)
    if kind in (Kind.CAST, Kind.UNTOUCHED):
        return kind
    if EXCLUDED in attrs:
        return Kind.FP32
    if policy and (op in policy.fp32_ops or _meets(op, attrs, policy.conditional_fp32_ops)):
        return Kind.FP32
    if policy and op in policy.low_ops:
        return Kind.LOW
    return Kind.FP32 if _meets(op, attrs, CONDITIONAL_FP32) else kind


def why_float32(op: str, attrs: Mapping[str, str], setting: Setting) -> str:
    """Why an operator computes in float32 whatever it is given; empty if it does not."""
    policy = setting.policy
    kind = kind_of(op, attrs, policy)
    if not setting.enabled:
        return "keep_fp32, autocast(False) or a decorator has turned casting off"
    if kind in (Kind.FP32, Kind.NORM):
        is_users = kind is not kind_of(op, {k: v for k, v in attrs.items() if k != EXCLUDED}, None)
        return "the user's lists name it" if is_users else "the operator table keeps it float32"
    if policy and not _holds_constants(op, attrs, policy.dtype):
        return f"{policy.dtype} cannot hold its constant"
    return ""


def _meets(
    op: str, attrs: Mapping[str, str], conditions: Iterable[tuple[str, str, tuple[str, ...]]]
) -> bool:
    return any(op == name and attrs.get(key) in values for name, key, values in conditions)


def decide(
    op: str,
    attrs: Mapping[str, str],
    dtypes: Sequence[str],
    setting: Setting,
    rank: int | None = None,
) -> Decision:
    """The dtypes of an operator that is given `dtypes`, the first of them with `rank` axes.

    Integers and float64 are never cast.
    """
    policy = setting.policy
    kind = kind_of(op, attrs, policy)
    if op == "dot" and rank == 1:  # a reduction, as in `clip_global_norm`
        kind = Kind.FP32
    never = NEVER_CAST.get(op, frozenset())
    if op == "RNN":  # only cuDNN narrows the states
        never = frozenset({lengths_input(attrs.get("mode"))} if setting.on_gpu else {2, 3, 4})
    data = [dtype for i, dtype in enumerate(dtypes) if i not in never]
    compute = _compute_dtype(kind, data, setting)
    if compute in HALVES and not _holds_constants(op, attrs, compute):
        compute = FLOAT32
    if compute == BFLOAT16 and setting.on_gpu:
        raise ValueError(
            f"MXNet 1.9.1 has no bfloat16 operators on a GPU ({op} needs one). Use "
            "target_dtype='float16' there, or run on a CPU."
        )
    result = compute
    if kind is Kind.NORM and setting.enabled and (not policy or policy.parameter_dtype in HALVES):
        result = widest(data[:1])
    if attrs.get("dtype") in HALVES and op != "Embedding":
        result = attrs["dtype"]
    inputs = tuple(
        dtype if dtype not in FLOATS else FLOAT32 if i in never else compute
        for i, dtype in enumerate(dtypes)
    )
    return Decision(inputs, compute, result)


def has_fp32_states(op: str, on_gpu: bool) -> bool:
    """Whether its results after the first stay fp32. cuDNN gives an RNN's arrays one dtype."""
    return op in BATCH_NORMS or (op == "RNN" and not on_gpu)


def _holds_constants(op: str, attrs: Mapping[str, str], dtype: str) -> bool:
    if op in BOUNDS:
        bounds = np.array([float(attrs.get(key, 0)) for key in BOUNDS[op]], np.float32)
        with np.errstate(over="ignore"):
            return bool((bounds.astype(for_numpy(dtype)) == bounds).all())
    size = abs(float(attrs.get("scalar", 0))) if op in SCALAR_ARITHMETIC else 0
    return dtype != FLOAT16 or not size or _FLOAT16_RANGE[0] <= size <= _FLOAT16_RANGE[1]


def _compute_dtype(kind: Kind, data: list[str], setting: Setting) -> str:
    if not data or any(dtype not in FLOATS for dtype in data):
        return FLOAT32
    if kind is Kind.LOW:
        if not setting.enabled:
            return widest(data)
        if setting.policy:
            return setting.policy.dtype
        return widest(dtype for dtype in data if dtype in HALVES)
    if kind is Kind.NEUTRAL:
        return data[0]
    return widest(data) if kind is Kind.WIDEST else FLOAT32


def in_fp32(attrs: Mapping[str, str]) -> dict[str, str]:
    """The attributes of an operator that stands in for a 16-bit one."""
    return {key: FLOAT32 if key == "dtype" and v in HALVES else v for key, v in attrs.items()}
