"""Reads an NDArray's dtype, address and autograd node, and calls operators past our patches."""

import ctypes
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

from mxnet import Context, _global_var, nd
from mxnet import numpy as mxnp
from mxnet.base import _LIB, c_str_array, check_call
from mxnet.ndarray._internal import _imperative_invoke

from .. import _dtypes
from .compat import attribute_text
from .storage import fields_at, word_at

#: What `mx.np` calls MXNet's structured bfloat16 dtype.
NUMPY_BFLOAT16 = _dtypes.for_mxnet(_dtypes.BFLOAT16).name


def dtype_of(array: nd.NDArray) -> str:
    return _dtypes.NAMES.get(fields_at(array.handle.value).dtype, "unknown")


def is_gpu(device: Context) -> bool:
    return bool(device.device_type == "gpu")


def is_on_cpu(array: nd.NDArray) -> bool:
    return not is_gpu(array.context)


@functools.cache
def operator_handle(op: str) -> int:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(op.encode(), ctypes.byref(handle)))
    return handle.value or 0


@functools.lru_cache(4096)
def _encoded(keys: tuple[str, ...], values: tuple[str, ...]) -> tuple[Any, ...]:
    return ctypes.c_int(len(keys)), c_str_array(keys), c_str_array(values)


_Handles, _Codes = ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int)


def call_operator(
    handle: int,
    inputs: Sequence[nd.NDArray],
    keys: Iterable[str],
    values: Iterable[Any],
    out: Any,
    is_numpy: bool,
    returns_list: bool,
) -> Any:
    """A quicker `_imperative_invoke`, which caches the C strings of the operator's attributes."""
    count, results, stypes = ctypes.c_int(), _Handles(), _Codes()
    if isinstance(out, nd.NDArray):
        count, results = ctypes.c_int(1), ctypes.pointer(out.handle)
    elif out is not None:
        return _imperative_invoke(handle, inputs, list(keys), values, out, is_numpy, returns_list)
    if status := _LIB.MXImperativeInvokeEx(
        ctypes.c_void_p(handle),
        ctypes.c_int(len(inputs)),
        (ctypes.c_void_p * len(inputs))(*[x.handle for x in inputs]),
        ctypes.byref(count),
        ctypes.byref(results),
        *_encoded(tuple(keys), tuple(map(attribute_text, values))),
        ctypes.byref(stypes),
    ):
        check_call(status)
    if out is not None:
        return out
    wrap = _global_var._np_ndarray_cls if is_numpy else _global_var._ndarray_cls
    if count.value == 1 and not returns_list:
        return wrap(ctypes.c_void_p(results[0]), True, stypes[0])
    return [wrap(ctypes.c_void_p(results[i]), True, stypes[i]) for i in range(count.value)]


def is_stock_invoke(function: Any) -> bool:
    """True if nothing else has patched `_imperative_invoke`, so `call_operator` may replace it."""
    return function is _imperative_invoke


class Call(NamedTuple):
    """An eager call of an operator."""

    op: str
    inputs: Sequence[nd.NDArray]
    attrs: dict[str, str]
    out: Any
    is_numpy: bool
    returns_list: bool

    def run(self) -> Any:
        op, inputs, attrs, *rest = self
        return call_operator(operator_handle(op), inputs, attrs, attrs.values(), *rest)


def invoke(op: str, inputs: Sequence[nd.NDArray], out: Any = None, **attrs: Any) -> Any:
    """Calls an operator as stock MXNet would. Results have the class of the first input."""
    is_numpy = bool(inputs) and isinstance(inputs[0], mxnp.ndarray)
    return call_operator(operator_handle(op), inputs, attrs, attrs.values(), out, is_numpy, False)


class History(Enum):
    """An array's place in autograd's graph."""

    CONSTANT = auto()
    LEAF = auto()
    COMPUTED = auto()


def node_name_of(array: nd.NDArray | int) -> bytes:
    """The name of an array's node in autograd's graph, which no other node ever gets.

    MXNet numbers them: "var3" for an array with a gradient, "grad3" for that gradient, "null4" for
    any other array that it has met, and "node_5" for a result.
    """
    symbol = ctypes.c_void_p()
    handle = ctypes.c_void_p(array) if isinstance(array, int) else array.handle
    if _LIB.MXAutogradGetSymbol(handle, ctypes.byref(symbol)):
        return b"null"
    name, found = ctypes.c_char_p(), ctypes.c_int()
    _LIB.MXSymbolGetName(symbol, ctypes.byref(name), ctypes.byref(found))
    node_name = name.value or b""
    _LIB.MXSymbolFree(symbol)
    return node_name


def node_names_under(heads: Iterable[int]) -> set[bytes]:
    """The node names of the leaves and constants that these array handles were computed from."""
    node_names: set[bytes] = set()
    symbol, count, names = ctypes.c_void_p(), ctypes.c_uint(), ctypes.POINTER(ctypes.c_char_p)()
    for head in heads:
        if not _LIB.MXAutogradGetSymbol(ctypes.c_void_p(head), ctypes.byref(symbol)):
            if not _LIB.NNSymbolListInputNames(symbol, 0, ctypes.byref(count), ctypes.byref(names)):
                node_names.update(names[: count.value])
            _LIB.MXSymbolFree(symbol)
    return node_names


def is_gradient_node(node_name: bytes, of: bytes) -> bool:
    return node_name == of.replace(b"var", b"grad")


def history_by(node_name: bytes) -> History:
    if node_name.startswith((b"null", b"grad")):
        return History.CONSTANT
    return History.LEAF if node_name.startswith(b"var") else History.COMPUTED


def history_of(array: nd.NDArray) -> History:
    # `node_name_of` is slow for most constants, since MXNet throws an exception with a stack trace.
    node = fields_at(array.handle.value).node
    if not node:
        return History.CONSTANT
    if word_at(node):
        return history_by(node_name_of(array))
    gradient = ctypes.c_void_p()
    _LIB.MXNDArrayGetGrad(array.handle, ctypes.byref(gradient))
    if not gradient:
        return History.CONSTANT
    _LIB.MXNDArrayFree(gradient)
    return History.LEAF


def mode() -> tuple[bool, bool]:
    """Whether this thread is recording, and whether it is training."""
    recording, training = ctypes.c_bool(), ctypes.c_bool()
    _LIB.MXAutogradIsRecording(ctypes.byref(recording))
    _LIB.MXAutogradIsTraining(ctypes.byref(training))
    return recording.value, training.value


def _set_mode(recording: bool, training: bool) -> None:
    before = ctypes.byref(ctypes.c_int())
    _LIB.MXAutogradSetIsRecording(recording, before)
    _LIB.MXAutogradSetIsTraining(training, before)


@contextmanager
def in_mode(recording: bool, training: bool) -> Iterator[None]:
    before = mode()
    if before == (recording, training):
        yield
        return
    try:
        _set_mode(recording, training)
        yield
    finally:
        _set_mode(*before)


def unrecorded() -> AbstractContextManager[None]:
    return in_mode(False, False)


def shape_of(handle: int) -> tuple[int, ...]:
    rank, sizes = ctypes.c_int(), ctypes.POINTER(ctypes.c_int64)()
    check_call(
        _LIB.MXNDArrayGetShapeEx64(ctypes.c_void_p(handle), ctypes.byref(rank), ctypes.byref(sizes))
    )
    return tuple(sizes[: max(rank.value, 0)])


def new_handle(array: nd.NDArray) -> ctypes.c_void_p:
    """A second C handle, which the caller must free, with the same memory and autograd node."""
    handle = ctypes.c_void_p()
    check_call(_LIB.MXShallowCopyNDArray(array.handle, ctypes.byref(handle)))
    return handle


def detached_from(handle: int) -> nd.NDArray:
    own = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayDetach(ctypes.c_void_p(handle), ctypes.byref(own)))
    return nd.sparse._ndarray_cls(own)


def address_of(array: nd.NDArray) -> int:
    # A stock convolution that is still reading a weight may queue a change of its layout. The
    # first wait is for such readers, and the second for what they queued.
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
    return address_to_read(array)


def address_to_read(array: nd.NDArray) -> int:
    """The address of an array's current values. Unlike `address_of`, it counts as no write."""
    array.wait_to_read()
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value or 0


def first_rows(x: nd.NDArray, size: int) -> nd.NDArray:
    """A view of enough leading rows to hold about `size` values. It launches no operator."""
    if x.size <= size:
        return x
    return nd.NDArray._slice(x.detach(), 0, max(1, size * x.shape[0] // x.size))
