"""Translations of elementwise operators and reductions, where stock's are wrong or missing."""

import numpy as np

from .builder import Builder, UnsupportedSetting, translates

#: Operators that are one ONNX operator on the same inputs. Stock has none of these.
_SAME = {"erf": "Erf", "sign": "Sign", "softsign": "Softsign", "broadcast_maximum": "Max"}
_SAME |= {"sinh": "Sinh", "cosh": "Cosh", "_npi_matmul": "MatMul"}
#: Stock's translations of these print to standard output, or are missing.
_WITH_SCALAR = {
    "_plus_scalar": "Add",
    "_minus_scalar": "Sub",
    "_rminus_scalar": "Sub",
    "_mul_scalar": "Mul",
    "_div_scalar": "Div",
    "_rdiv_scalar": "Div",
    "_power_scalar": "Pow",
    "_rpower_scalar": "Pow",
}
_COMPARISONS = {
    "_greater_equal_scalar": "GreaterOrEqual",
    "_lesser_equal_scalar": "LessOrEqual",
    "_not_equal_scalar": "Equal",
}
_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "max": "ReduceMax",
    "min": "ReduceMin",
    "prod": "ReduceProd",
}


@translates(*_SAME)
def _same(n: Builder) -> str:
    return n.make(_SAME[n.op], *n.inputs)


@translates(*_WITH_SCALAR)
def _with_scalar(n: Builder) -> str:
    operands = [n.inputs[0], _scalar(n)]
    return n.make(_WITH_SCALAR[n.op], *(operands[::-1] if n.op.startswith("_r") else operands))


@translates(*_COMPARISONS)
def _comparison(n: Builder) -> str:
    truth = n.make(_COMPARISONS[n.op], n.inputs[0], _scalar(n))
    return n.cast(n.make("Not", truth) if "_not_" in n.op else truth, n.results[0].dtype)


def _scalar(n: Builder) -> str:
    return n.constant(float(n.attrs["scalar"]), n.operands[0].dtype)


@translates("log1p")
def _log1p(n: Builder) -> str:
    """log(1 + x) would lose a small x. This form divides the rounding of 1 + x out again."""
    x, one = n.inputs[0], n.constant(1)
    rounded = n.make("Add", x, one)
    corrected = n.make("Mul", n.make("Log", rounded), n.make("Div", x, n.make("Sub", rounded, one)))
    return n.make("Where", n.make("Equal", rounded, one), x, corrected)


@translates("trunc", "fix")
def _truncate(n: Builder) -> str:
    return n.make("Mul", n.make("Sign", *n.inputs), n.make("Floor", n.make("Abs", *n.inputs)))


@translates("_mod_scalar")
def _remainder(n: Builder) -> str:
    """MXNet's result has the divisor's sign, and that of ONNX's Mod the dividend's."""
    divisor = _scalar(n)
    rest = n.make("Mod", *n.inputs, divisor, fmod=1)
    is_opposite = n.make("Less", n.make("Mul", rest, divisor), n.constant(0, n.operands[0].dtype))
    return n.make("Where", is_opposite, n.make("Add", rest, divisor), rest)


@translates("dot", "_np_dot")
def _dot(n: Builder) -> str:
    """Stock's logs a warning at each use, and is wrong if the second operand is not a matrix."""
    if len(n.operands[1].shape) != 2 or (n.get("transpose_a") and len(n.operands[0].shape) != 2):
        raise UnsupportedSetting("an operand that is not a matrix")
    sides = zip(n.inputs, "ab", strict=True)
    turned = (n.make("Transpose", x) if n.get(f"transpose_{side}") else x for x, side in sides)
    return n.make("MatMul", *turned)


@translates("rsqrt")
def _rsqrt(n: Builder) -> str:
    return n.make("Reciprocal", n.make("Sqrt", *n.inputs))


@translates("round")
def _round(n: Builder) -> str:
    """MXNet rounds a half away from zero, and ONNX's Round to the even number."""
    size = n.make("Floor", n.make("Add", n.make("Abs", *n.inputs), n.constant(0.5)))
    return n.make("Mul", n.make("Sign", *n.inputs), size)


@translates(*_REDUCTIONS)
def _reduction(n: Builder) -> str:
    """Stock's ignores `exclude`, and gives a wrong shape for some axes."""
    everything = np.arange(len(n.operands[0].shape))
    axes = everything[np.atleast_1d(n.get("axis", everything))]
    if n.get("exclude") and n.get("axis") is not None:
        axes = np.setdiff1d(everything, axes)
    if not axes.size:  # to ONNX, no axes means all of them
        return n.inputs[0]
    if n.op == "sum":
        return n.as_result(n.make("ReduceSum", *n.inputs, n.integers(axes)))
    return n.as_result(n.make(_REDUCTIONS[n.op], *n.inputs, axes=axes.tolist()))
