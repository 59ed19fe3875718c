"""Operators that give the same result as another, and so share its translation."""

_COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal")
#: The name of each arithmetic operator in NumPy mode, for two arrays, and with a scalar.
_ARITHMETIC = (
    ("add", "add", "plus"),
    ("subtract", "sub", "minus"),
    ("multiply", "mul", "mul"),
    ("true_divide", "div", "div"),
    ("power", "power", "power"),
)
_FUNCTIONS = ("exp", "log", "log1p", "sqrt", "square", "tanh", "sin", "cos", "negative", "floor")

SYNONYMS = {
    **{f"_{name}": f"broadcast_{name}" for name in _COMPARISONS},
    "_mod": "broadcast_mod",
    # NumPy mode's operators. The others differ in their attributes or their dtypes.
    **{f"_npi_{name}": f"broadcast_{arrays}" for name, arrays, _ in _ARITHMETIC},
    **{f"_npi_{name}_scalar": f"_{scalar}_scalar" for name, _, scalar in _ARITHMETIC},
    **{f"_npi_r{name}_scalar": f"_r{scalar}_scalar" for name, _, scalar in _ARITHMETIC},
    **{f"_npi_{name}": name for name in _FUNCTIONS},
    **dict.fromkeys(("_np_reshape", "_npx_reshape", "_np_squeeze"), "Reshape"),
    "_npi_absolute": "abs",
    "_npx_relu": "relu",
    "_npx_sigmoid": "sigmoid",
    "_npi_stack": "stack",
    "_np_transpose": "transpose",
    "_np_sum": "sum",
    "_npi_mean": "mean",
    "_np_max": "max",
    "_np_min": "min",
}
