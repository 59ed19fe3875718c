"""The results of deferred eager operators.

The program gets a proxy: an object of stock's own `NDArray` class whose `handle` attribute is not
set yet. All code that needs the values reads `handle`, and that read flushes the trace. From then
on the proxy is an ordinary array.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd

from .._mxnet.arrays import new_handle
from .._mxnet.gluon import shortcuts
from .._mxnet.storage import short_shape

Getter = Callable[[nd.NDArray], Any]
#: The results that have not been computed, by the `id` of their proxies.
pending: dict[int, "LazyValue"] = {}


class LazyValue:
    """Result number `slot` of a `Step` of a `Trace`."""

    __slots__ = ("array", "base", "proxy", "shape", "slot", "step", "trace")

    def __init__(
        self, trace: Any, step: Any, slot: int, shape: tuple[int, ...], is_numpy: bool
    ) -> None:
        self.trace, self.step, self.slot, self.shape = trace, step, slot, shape
        #: The computed array. It is set only while the trace is being flushed.
        self.array: Any = None
        #: The result whose memory it shares, if it is a view.
        self.base: LazyValue | None = None
        self.proxy: Any = object.__new__(mx.np.ndarray if is_numpy else nd.NDArray)
        self.proxy.writable = True
        pending[id(self.proxy)] = self

    def is_held(self) -> bool:
        """Whether the program still refers to the proxy. `NDArray` supports no weak reference."""
        return self.proxy is not None and _references(self) > _UNHELD

    def resolve(self) -> None:
        """Sets the proxy's handle. One that was not computed gets a null handle, for `__del__`."""
        if (proxy := self.proxy) is not None:
            proxy.handle = ctypes.c_void_p() if self.array is None else new_handle(self.array)
            pending.pop(id(proxy), None)
        self.proxy = self.array = None


def _references(value: LazyValue) -> int:
    return sys.getrefcount(value.proxy)


def _count_unheld() -> int:
    """What `_references` gives for a proxy that nobody else holds. It varies between Pythons."""
    value = object.__new__(LazyValue)
    value.proxy = object()
    return _references(value)


_UNHELD = _count_unheld()


def is_deferred(x: Any) -> bool:
    return id(x) in pending


def materialize(x: Any) -> Any:
    """Returns `x`, after flushing its trace if it is a proxy."""
    if value := pending.get(id(x)):
        value.trace.flush()
    return x


def missing_attribute(original: Any, array: nd.NDArray, name: str) -> Any:
    """`NDArray.__getattr__`, which Python calls only for an attribute that is not set."""
    return object.__getattribute__(materialize(array) if name == "handle" else array, name)


def shape(original: Getter, array: nd.NDArray) -> Any:
    """`NDArray.shape`. A proxy answers this and the properties below without a flush."""
    value = pending.get(id(array))
    return value.shape if value else short_shape(array) or original(array)


def dtype(original: Getter, array: nd.NDArray) -> Any:
    return np.float32 if id(array) in pending else shortcuts.dtype(original, array)


def stype(original: Getter, array: nd.NDArray) -> Any:
    return "default" if id(array) in pending else original(array)


def device(original: Getter, array: nd.NDArray) -> Any:
    # Each call needs a new object, since a Context stores the one that `with` must restore.
    value = pending.get(id(array))
    return mx.Context(value.trace.context) if value else shortcuts.device(original, array)
