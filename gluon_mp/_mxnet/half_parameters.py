"""Hooks that let Gluon's Parameters be float16 or bfloat16."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon import Parameter, ParameterDict

from .. import _arrays, _dtypes
from .._dtypes import BFLOAT16, FLOAT32, HALVES
from .arrays import dtype_of, invoke
from .patches import Patches

Original = Callable[..., Any]


def install(patches: Patches) -> None:
    patches.wrap(Parameter, "cast", _cast)
    patches.wrap(Parameter, "_finish_deferred_init", _finish_deferred_init)
    patches.wrap(Parameter, "_init_impl", _init_impl)
    patches.wrap(Parameter, "_load_init", _load_init)
    patches.wrap(Parameter, "_reduce", _reduce)
    patches.wrap(Parameter, "set_data", _set_data)
    patches.wrap(Parameter, "zero_grad", _zero_grad)
    patches.wrap(Parameter, "__repr__", _repr)
    patches.wrap(ParameterDict, "zero_grad", _zero_grads)


def _half_name(dtype: Any) -> str | None:
    """The name of a 16-bit dtype; None for any other, which is left to MXNet."""
    try:
        name = _dtypes.name_of(dtype)
    except ValueError:
        return None
    return name if name in HALVES else None


def copy_as(x: nd.NDArray, dtype: str) -> nd.NDArray:
    """A copy of a dense or row-sparse array in `dtype`, rounded to nearest even."""
    if dtype_of(x) == dtype:
        return x.copy()
    if x.stype == "default":
        return _arrays.convert(x, dtype)
    kind = {"ctx": x.context, "dtype": _dtypes.for_mxnet(dtype)}
    if x.indices.size == 0:
        return nd.sparse.zeros(x.stype, x.shape, **kind)
    return nd.sparse.row_sparse_array((_arrays.convert(x.data, dtype), x.indices), shape=x.shape, **kind)


def _converted(x: nd.NDArray, dtype: str) -> nd.NDArray:
    with autograd.pause():
        return x if dtype_of(x) == dtype else copy_as(x, dtype)


def _zero(x: nd.NDArray) -> None:
    if x.stype == "default":
        invoke("_zeros", [], x, shape=x.shape, ctx=x.context, dtype=dtype_of(x))
    else:
        nd.sparse.zeros(x.stype, x.shape, x.context, x.dtype).copyto(x)


def _cast(original: Original, param: Parameter, dtype: Any) -> None:
    if not (_half_name(dtype) or _half_name(param.dtype)):
        original(param, dtype)
        return
    name = _dtypes.name_of(dtype)
    if param._data is not None:
        param._data = [_converted(x, name) for x in param._data]
        if param._grad is not None:
            param._grad = [_converted(x, name) for x in param._grad]
            autograd.mark_variables(param._data, param._grad, param.grad_req)
    param._dtype = _dtypes.for_mxnet(name)
    # MXNet keeps the symbol, and with it the old dtype, of a parameter that has been traced.
    param._var = None


def _finish_deferred_init(original: Original, param: Parameter) -> None:
    """Initialisers run in float32, where all of them work, and their result is rounded once."""
    name = _half_name(param.dtype)
    if not (name and param._deferred_init):
        original(param)
        return
    param._dtype = _dtypes.for_mxnet(FLOAT32)
    try:
        original(param)
    finally:
        param.cast(name)


def _init_impl(original: Original, param: Parameter, data: nd.NDArray, ctx_list: Any) -> None:
    # Data that was set before a deferred initialisation has not met the parameter's dtype yet.
    if _half_name(param.dtype) or dtype_of(data) in HALVES:
        data = _converted(data, _dtypes.name_of(param.dtype or dtype_of(data)))
    original(param, data, ctx_list)


def _load_init(
    original: Original,
    param: Parameter,
    data: nd.NDArray,
    ctx: Any,
    cast_dtype: bool = False,
    dtype_source: str = "current",
) -> None:
    saved = dtype_of(data)
    if param.dtype is None or not (_half_name(param.dtype) or saved in HALVES):
        original(param, data, ctx, cast_dtype, dtype_source)
        return
    if cast_dtype and dtype_source not in ("current", "saved"):
        raise ValueError(f"dtype_source is {dtype_source!r}; use 'current' or 'saved'")
    param.cast(saved if cast_dtype and dtype_source == "saved" else param.dtype)
    name = _dtypes.name_of(param.dtype)
    if cast_dtype or {saved, name} <= set(_dtypes.FLOATS):
        data = _converted(data, name)
    original(param, data, ctx)


def _reduce(original: Original, param: Parameter) -> nd.NDArray:
    """The mean over contexts, taken in float32, where a sum neither overflows nor rounds."""
    name = _half_name(param.dtype)
    if not name or param._stype != "default":
        return original(param)
    copies = [x.copyto(mx.cpu()) for x in param.list_data()]
    if len(copies) == 1:
        return copies[0]
    first, *others = (_converted(x, FLOAT32) for x in copies)
    return _converted(sum((x / len(copies) for x in others), first / len(copies)), name)


def _set_data(original: Original, param: Parameter, data: Any) -> None:
    name = _half_name(param.dtype)
    if not isinstance(data, nd.NDArray):
        if name or _half_name(getattr(data, "dtype", None)):
            data = _arrays.array(data, name or param.dtype)
            data = data.as_np_ndarray() if mx.util.is_np_array() else data
    elif param._data is not None and (name or dtype_of(data) in HALVES):
        data = _converted(data, dtype_of(param._data[0]))
    original(param, data)


def _zero_grad(original: Original, param: Parameter) -> None:
    if _half_name(param.dtype) != BFLOAT16:
        original(param)
        return
    for grad in param._grad or ():
        _zero(grad)


def _zero_grads(original: Original, params: ParameterDict) -> None:
    # The stock operator takes one dtype for all its arrays from the first.
    wide = ParameterDict()
    for key, param in params.items():
        if _half_name(param.dtype):
            param.zero_grad()
        else:
            wide._params[key] = param
    original(wide)


def _repr(original: Original, param: Parameter) -> str:
    text = original(param)
    return text.replace(str(param.dtype), BFLOAT16) if _half_name(param.dtype) == BFLOAT16 else text
