"""Executors that we run ourselves, without stock's graph: reshaped ones, and buckets.

Binding builds a graph and plans memory that we never use. It also counts as a write to every
weight, so the native core would pack each one again. An `UnboundExecutor` has only the arrays, and
binds if something needs stock's executor after all: a monitor, `debug_str`, or a call after
`amp.reset`.
"""

import math
from typing import Any, NamedTuple

import mxnet as mx
from mxnet import nd

from . import storage
from .binding import HEADS, outputs_with_head_gradients

_stock_bind = mx.sym.Symbol.bind


class UnboundExecutor(mx.executor.Executor):
    #: What `debug_str` gave before stock's graph was freed. It is long, so it is given only once.
    description = ""

    def __init__(
        self, like: Any, source: Any, arguments: list[Any], gradients: Any, outputs: list[Any]
    ) -> None:
        """It has the symbol and settings of the executor `like`, and shares `source`'s memory."""
        caches = "_arg_dict", "_grad_dict", "_aux_dict", "_output_dict", "_optimized_symbol"
        settings = "_symbol", "_ctx", "_grad_req", "_group2ctx", "_monitor_callback", "_monitor_all"
        self.__dict__.update(
            {name: getattr(like, name) for name in settings}, **dict.fromkeys(caches)
        )
        #: The bound executor whose memory this one shares, directly or through others.
        self.source: Any = getattr(source, "source", source)
        self.arg_arrays, self.grad_arrays, self.outputs = arguments, gradients, outputs
        self.aux_arrays = [*like.aux_arrays]
        setattr(self, HEADS, outputs_with_head_gradients(like))

    def debug_str(self) -> str:
        text, self.description = self.description, ""
        return text or super().debug_str()

    def __getattr__(self, name: str) -> Any:
        if name != "handle":
            raise AttributeError(f"'Executor' object has no attribute {name!r}")
        names = self._symbol.list_arguments()
        pairs = zip(names, self.grad_arrays or (), strict=False)
        gradients = {name: x for name, x in pairs if x is not None}
        self._bound = _stock_bind(
            self._symbol,
            self._ctx,
            self.arg_arrays,
            gradients,
            self._grad_req,
            self.aux_arrays,
            None,
            self.source,
        )
        # The program may hold our output arrays, so they are given the memory that stock writes to.
        for own, stocks in zip(self.outputs, self._bound.outputs, strict=True):
            own.copyto(stocks)
            storage.exchange(own, stocks)
        self.handle = self._bound.handle
        return self.handle

    def __del__(self) -> None:
        """`_bound` owns the handle."""


class Reshape(NamedTuple):
    arguments: list[Any]
    gradients: list[Any]
    output_shapes: list[tuple[int, ...]]
    #: Whether all its arrays are views of the original executor's.
    is_in_place: bool


def plan_reshape(
    executor: Any, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Any
) -> Reshape | None:
    """The arrays that `executor.reshape` would give; None for unusual cases and errors."""
    symbol, arrays = executor._symbol, executor.arg_arrays
    gradients = executor.grad_arrays or [None] * len(arrays)
    try:
        of_arguments, of_outputs, of_states = symbol.infer_shape_partial(**shapes)
    except (mx.MXNetError, TypeError):
        return None
    is_known = of_outputs and all(
        shape and min(shape) > 0 for shape in [*of_arguments, *of_outputs]
    )
    is_plain = all(type(x) is nd.NDArray for x in executor.outputs)
    if not (is_known and is_plain and of_states == [x.shape for x in executor.aux_arrays]):
        return None
    arguments, gradients, is_in_place = list(arrays), list(gradients), True
    for i, (name, shape) in enumerate(zip(symbol.list_arguments(), of_arguments, strict=True)):
        if shape == arrays[i].shape:
            continue
        grows = math.prod(shape) > arrays[i].size
        is_in_place &= not grows
        is_allowed = (partial_shaping or name in shapes) and (allow_up_sizing or not grows)
        for owner in arguments, gradients:
            if (x := owner[i]) is not None:
                if not is_allowed or type(x) is not nd.NDArray:
                    return None
                owner[i] = nd.zeros(shape, x.context, x.dtype) if grows else _front(x, shape)
    return Reshape(arguments, gradients, of_outputs, is_in_place)


def reshaped(executor: Any, plan: Reshape) -> UnboundExecutor:
    pairs = zip(plan.output_shapes, executor.outputs, strict=True)
    outputs = [nd.zeros(shape, old.context, old.dtype) for shape, old in pairs]
    return UnboundExecutor(executor, executor, [*plan.arguments], [*plan.gradients], outputs)


def stripped(executor: Any, source: Any) -> UnboundExecutor | None:
    """The arrays of an executor that was just bound to share `source`'s memory; None if unusual."""
    if not all(type(x) is nd.NDArray and x.shape for x in executor.outputs):
        return None
    arrays = executor.arg_arrays, executor.grad_arrays, executor.outputs
    unbound = UnboundExecutor(executor, source, *arrays)
    unbound.description = executor.debug_str()  # a Module asks for it at once
    return unbound


def _front(x: nd.NDArray, shape: tuple[int, ...]) -> nd.NDArray:
    """A view of the first elements of `x`."""
    return x.detach().reshape((-1,))[: math.prod(shape)].reshape(shape)
