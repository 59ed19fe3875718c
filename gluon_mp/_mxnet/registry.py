"""MXNet's registry of operators."""

import ctypes
import functools
import json
from typing import Any

from mxnet.base import _LIB, MXNetError, check_call
from mxnet.operator import get_all_registered_operators, get_operator_arguments
from mxnet.symbol import Symbol, var
from mxnet.symbol._internal import _symbol_creator

from .arrays import operator_handle


@functools.cache
def forward_operators() -> list[str]:
    """The sorted names of the registered operators, without aliases, gradients and our own."""
    names = (op for op in get_all_registered_operators() if "backward" not in op)
    return sorted({op for op in map(registered_name, names) if op and "gluon_mp" not in op})


@functools.cache
def is_extension(op: str) -> bool:
    """Whether `mx.library.load` registered an operator. Only it declares such an argument type."""
    return "NDArray[]" in get_operator_arguments(op).types


def symbol_json(document: object) -> str:
    """The text of a symbol's parsed JSON. MXNet cannot read escapes of non-ASCII letters."""
    return json.dumps(document, ensure_ascii=False)


def load_operators(path: str) -> None:
    """Registers a library's operators. `mx.library.load` would also rewrite MXNet's modules."""
    check_call(_LIB.MXLoadLib(path.encode(), ctypes.c_uint(0)))


@functools.cache
def name_of_handle(handle: int) -> str:
    """The registered name of an operator, whichever alias it was called by."""
    name, count = ctypes.c_char_p(), ctypes.c_uint()
    texts = [ctypes.byref(ctypes.c_char_p()) for _ in range(3)]
    lists = [ctypes.byref(ctypes.POINTER(ctypes.c_char_p)()) for _ in range(3)]
    check_call(
        _LIB.MXSymbolGetAtomicSymbolInfo(
            ctypes.c_void_p(handle),
            ctypes.byref(name),
            texts[0],
            ctypes.byref(count),
            *lists,
            *texts[1:],
        )
    )
    return (name.value or b"").decode()


def registered_name(op: str) -> str | None:
    try:
        return name_of_handle(operator_handle(op))
    except MXNetError:
        return None


#: Operators whose `num_args` attribute MXNet fills in for an eager call, but not for a symbol.
_COUNTED = (
    "Concat",
    "UpSampling",
    "_npi_concatenate",
    "add_n",
    "stack",
    "_npi_stack",
    "_rnn_param_concat",
)


def operator_symbol(op: str, attrs: dict[str, str], count: int, name: str) -> Symbol | None:
    """The symbol of one operator on variables named "0", "1"...; None if MXNet refuses it."""
    if op in _COUNTED:
        attrs = {**attrs, "num_args": str(count)}
    inputs = [var(str(i)) for i in range(count)]
    try:
        symbol = _symbol_creator(
            operator_handle(op), inputs, {}, list(attrs), list(attrs.values()), name, False
        )
    except MXNetError:
        return None
    return symbol if symbol.list_inputs() == [str(i) for i in range(count)] else None


def document_without_casts(symbol: Symbol) -> dict[str, Any]:
    """`symbol.tojson()`, parsed. Stock's never frees the copy from which it removes `amp_cast`."""
    handle = ctypes.c_void_p()
    check_call(_LIB.MXSymbolRemoveAmpCast(symbol.handle, ctypes.byref(handle)))
    return json.loads(Symbol(handle).tojson(remove_amp_cast=False))
