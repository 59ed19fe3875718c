"""The places where MXNet is intercepted. What happens there is the caller's business."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon import HybridBlock
from mxnet.ndarray import register
from mxnet.ndarray.numpy import _api_internal

from .._dtypes import BFLOAT16
from .._runtime.bfloat16_arrays import NUMPY_NAME
from .._runtime.patches import Patches
from .arrays import operator_handle
from .registry import name_of_handle

stock_invoke = register._imperative_invoke
_stock_call = nd.CachedOp.__call__
_running = threading.local()


class Call(NamedTuple):
    """An eager call of an operator."""

    op: str
    inputs: Sequence[nd.NDArray]
    attrs: dict[str, str]
    out: Any
    is_numpy: bool
    returns_list: bool

    def run(self) -> Any:
        keys, values = list(self.attrs), list(self.attrs.values())
        handle = operator_handle(self.op)
        return stock_invoke(
            handle, self.inputs, keys, values, self.out, self.is_numpy, self.returns_list
        )


def intercept_operators(
    patches: Patches,
    concerns: Callable[[str, Sequence[nd.NDArray], Sequence[Any], Any], bool],
    run: Callable[[Call], Any],
) -> None:
    """Sends to `run` the eager calls for which `concerns(op, inputs, values, out)` holds."""

    def invoke(
        handle: int, inputs: Any, keys: Any, values: Any, out: Any, is_numpy: bool, is_list: bool
    ) -> Any:
        op = name_of_handle(handle)
        if is_numpy and "dtype" in keys:
            values = [BFLOAT16 if str(v) == NUMPY_NAME else v for v in values]
        if not concerns(op, inputs, values, out):
            return stock_invoke(handle, inputs, keys, values, out, is_numpy, is_list)
        attrs = {key: str(value) for key, value in zip(keys, values, strict=True)}
        return run(Call(op, inputs, attrs, out, is_numpy, is_list))

    # Every generated operator function looks this name up in the module that generated it.
    patches.replace(register, "_imperative_invoke", invoke)


def around_tensordot(patches: Patches, around: Callable[..., Any]) -> None:
    """`mx.np.tensordot` is the one operator with array inputs that takes another way in."""
    patches.wrap(_api_internal, "tensordot", around)


def after_recording(patches: Patches, ended: Callable[[], None]) -> None:
    """Calls `ended` when the outermost `autograd.record()` closes."""

    def leave(original: Callable[..., None], scope: Any, *error: Any) -> None:
        original(scope, *error)
        if scope._enter_is_record and not scope._prev_is_record:
            ended()

    patches.wrap(autograd._RecordingStateScope, "__exit__", leave)


class Traced(NamedTuple):
    """A hybridized Block as MXNet has traced it."""

    block: HybridBlock
    #: MXNet's own compiled form. A new one means that the Block was traced again.
    cached_op: nd.CachedOp

    @property
    def symbol(self) -> mx.sym.Symbol:
        return self.block._cached_graph[1]

    def run_stock(self, arrays: Sequence[nd.NDArray]) -> Any:
        return _stock_call(self.cached_op, *arrays)

    def compile(
        self, symbol: mx.sym.Symbol, is_parameter: Sequence[bool], allows_static: bool
    ) -> nd.CachedOp:
        flags = {
            **dict(self.block._flags),
            "data_indices": [i for i, flag in enumerate(is_parameter) if not flag],
            "param_indices": [i for i, flag in enumerate(is_parameter) if flag],
            # A lowered graph has few nodes, and inlining one loses the gradient of an input that
            # is also an output.
            "inline_limit": 0,
        }
        if not allows_static:
            flags.update(static_alloc=False, static_shape=False)
        cached_op = nd.CachedOp(symbol, list(flags.items()))
        cached_op.is_np_sym = self.cached_op.is_np_sym
        return cached_op

    def run(
        self,
        cached_op: nd.CachedOp,
        arrays: Sequence[nd.NDArray],
        after: Callable[[str, str], None] | None,
    ) -> Any:
        def finished(name: bytes, op: bytes, handle: int) -> None:
            nd.NDArray(ctypes.c_void_p(handle)).wait_to_read()
            after(name.decode(), op.decode())  # type: ignore[misc]

        if after:
            cached_op._register_op_hook(finished)
        elif self.block._callback:
            cached_op._register_op_hook(self.block._callback, self.block._monitor_all)
        return _stock_call(cached_op, *arrays)


def intercept_graphs(patches: Patches, run: Callable[[Traced, Sequence[nd.NDArray]], Any]) -> None:
    """Sends each call of a hybridized Block to `run`, with the arrays for its symbol's inputs."""

    def call_block(original: Callable[..., Any], block: HybridBlock, *args: Any) -> Any:
        previous, _running.block = getattr(_running, "block", None), block
        try:
            return original(block, *args)
        finally:
            _running.block = previous

    def call(cached_op: nd.CachedOp, *arrays: nd.NDArray, **kwargs: Any) -> Any:
        block = getattr(_running, "block", None)
        if block is None or block._cached_op is not cached_op:
            return _stock_call(cached_op, *arrays, **kwargs)
        return run(Traced(block, cached_op), arrays)

    patches.wrap(HybridBlock, "_call_cached_op", call_block)
    patches.replace(nd.CachedOp, "__call__", call)
