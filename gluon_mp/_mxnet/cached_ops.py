"""Creates and runs `CachedOp`s, MXNet's compiled graphs, without going through our patches."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref
from typing import Any

import mxnet as mx
from mxnet import _global_var, nd
from mxnet.base import _LIB, check_call

_Handles, _Codes = ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int)


def create(
    symbol: mx.sym.Symbol, flags: Mapping[str, Any], is_bound: Sequence[bool], is_numpy: bool
) -> nd.CachedOp:
    """Compiles a symbol. `is_bound` says which inputs are the same array at every call."""
    flags = {
        **flags,
        "data_indices": [i for i, flag in enumerate(is_bound) if not flag],
        "param_indices": [i for i, flag in enumerate(is_bound) if flag],
        # Never inline. By default MXNet inlines a graph of few nodes, as ours are, and then loses
        # the gradient of an input that is also an output.
        "inline_limit": 0,
    }
    cached_op = nd.CachedOp(symbol, list(flags.items()))
    cached_op.is_np_sym = is_numpy
    return cached_op


def is_numpy(cached_op: Any) -> bool:
    return bool(cached_op.is_np_sym)


def set_hook(cached_op: nd.CachedOp, hook: Callable[..., None], sees_inputs: bool) -> None:
    cached_op._register_op_hook(hook, sees_inputs)


def run(
    cached_op: nd.CachedOp, arrays: Sequence[nd.NDArray], after: Callable[[str, str], None] | None
) -> list[nd.NDArray]:
    """Runs a graph. `after` is called with each operator's name and type when it has finished."""
    if after:

        def finished(name: bytes, op: bytes, handle: int) -> None:
            nd.NDArray(ctypes.c_void_p(handle)).wait_to_read()
            after(name.decode(), op.decode())

        set_hook(cached_op, finished, False)
    return run_on_handles(cached_op, handles_of(arrays))


def handles_of(arrays: Sequence[nd.NDArray | None]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(arrays))(*[None if x is None else x.handle for x in arrays])


def run_on_handles(
    cached_op: nd.CachedOp, handles: ctypes.Array[ctypes.c_void_p]
) -> list[nd.NDArray]:
    # End any open `mx.engine.bulk` batch first. The engine counts a write only after its whole
    # batch has run, and the core relies on that count to see that a cached weight has changed.
    size, count, results, stypes = ctypes.c_int(), ctypes.c_int(), _Handles(), _Codes()
    _LIB.MXEngineSetBulkSize(0, byref(size))
    try:
        outputs = byref(count), byref(results), byref(stypes)
        inputs = ctypes.c_int(len(handles)), handles
        check_call(_LIB.MXInvokeCachedOpEx(cached_op.handle, *inputs, *outputs))
    finally:
        if size.value:
            _LIB.MXEngineSetBulkSize(size.value, byref(size))
    wrap = _global_var._np_ndarray_cls if cached_op.is_np_sym else _global_var._ndarray_cls
    return [wrap(ctypes.c_void_p(results[i]), True, stypes[i]) for i in range(count.value)]
