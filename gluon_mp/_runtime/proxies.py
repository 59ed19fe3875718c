"""The arrays that eager code holds while their work waits in a trace."""

import weakref
from typing import TYPE_CHECKING, Any

import mxnet as mx
import numpy as np
from mxnet import nd

if TYPE_CHECKING:
    from .deferred import Step, Trace


class Cell:
    """One result of a step."""

    __slots__ = ("array", "base", "proxy", "shape", "slot", "step", "trace")

    def __init__(self, trace: "Trace", step: "Step", slot: int, shape: tuple[int, ...]) -> None:
        self.trace, self.step, self.slot, self.shape = trace, step, slot, shape
        #: Its value, once the trace has been launched.
        self.array: Any = None
        #: The result whose memory it shares, if it is a view.
        self.base: Cell | None = None

    def make_proxy(self, is_numpy: bool) -> nd.NDArray:
        proxy: Any = object.__new__(_NumpyProxy if is_numpy else _Proxy)
        proxy.cell, proxy.writable = self, True
        self.proxy = weakref.ref(proxy)
        return proxy

    def value(self) -> nd.NDArray:
        if self.array is None:
            self.trace.launch()
        return self.array


class _Waiting:
    """Answers what it knows. Anything else needs the handle, which launches the trace."""

    __slots__ = ()
    cell: Cell

    def __del__(self) -> None:
        pass

    handle = property(lambda self: self.cell.value().handle)
    shape = property(lambda self: self.cell.shape)
    context = ctx = property(lambda self: self.cell.trace.context)
    dtype = property(lambda self: np.float32)
    stype = property(lambda self: "default")


class _Proxy(_Waiting, nd.NDArray):
    __slots__ = ("__weakref__", "cell")
    __class__ = property(lambda self: nd.NDArray)

    def reshape(self, *shape: Any, **options: Any) -> nd.NDArray:
        if self.cell.array is None and (view := self.cell.trace.view(self, shape, options)):
            return view[0]
        return nd.NDArray.reshape(self, *shape, **options)


class _NumpyProxy(_Waiting, mx.np.ndarray):
    __class__ = property(lambda self: mx.np.ndarray)
    dtype = property(lambda self: np.dtype(np.float32))


PROXIES = frozenset({_Proxy, _NumpyProxy})
