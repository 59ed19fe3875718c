"""Knows which arrays are Parameters', and registers their buffers with the native core."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mxnet import nd
from mxnet.base import _LIB
from mxnet.gluon import Parameter

from .arrays import address_of, dtype_of, is_on_cpu


@dataclass(eq=False)
class Tracked:
    """One Parameter's arrays. Holding them keeps their addresses from being reused."""

    parameter: "weakref.ref[Parameter]"
    data: list[nd.NDArray]
    grads: list[nd.NDArray] | None
    dtype: str
    wants_gradient: bool
    is_sparse: bool
    release: Callable[[], None] = field(init=False)
    #: Whether one recording has used it twice.
    is_shared: bool = False


_by_array: dict[int, Tracked] = {}
_by_parameter: "weakref.WeakKeyDictionary[Parameter, Tracked]" = weakref.WeakKeyDictionary()


def track(param: Parameter, core: Callable[[], ctypes.CDLL | None]) -> None:
    """Notes a Parameter's arrays, or that it has replaced them."""
    known = _by_array.get(id(param._data[0]))
    if known and known.data is param._data and known.grads is param._grad:
        return
    stale = _by_parameter.pop(param, None)
    if stale:
        stale.release()
    is_sparse = param._stype != "default" or param._grad_stype != "default"
    dtype, wants_gradient = dtype_of(param._data[0]), param.grad_req != "null"
    entry = Tracked(weakref.ref(param), param._data, param._grad, dtype, wants_gradient, is_sparse)
    on_cpu = [] if is_sparse else [x for x in param._data if is_on_cpu(x)]
    library: Any = core() if on_cpu else None
    buffers = [(x, False) for x in on_cpu if library]
    if param.grad_req == "add":
        buffers += [(x.grad, True) for x, _ in buffers]
    addresses = [address_of(x) for x, _ in buffers]
    for address, (_, accumulates) in zip(addresses, buffers, strict=True):
        library.gmp_register_buffer(address, accumulates)
    entry.release = weakref.finalize(param, _release, param._data, buffers, addresses, library)
    _by_parameter[param] = entry
    _by_array.update(dict.fromkeys(map(id, param._data), entry))


def _release(data: list[nd.NDArray], buffers: list, addresses: list[int], library: Any) -> None:
    # A backward pass that is still queued has to find its buffer registered.
    for array, accumulates in buffers:
        if accumulates:
            _LIB.MXNDArrayWaitToRead(array.handle)
    for address in addresses:
        library.gmp_forget_buffer(address)
    for array in data:
        _by_array.pop(id(array), None)


def tracked(array: nd.NDArray, core: Callable[[], ctypes.CDLL | None]) -> Tracked | None:
    """What is known of the Parameter that `array` belongs to, if it does."""
    entry = _by_array.get(id(array))
    param = entry.parameter() if entry else None
    if entry is None or param is None or param._data is None:
        return None
    if entry.data is param._data and entry.grads is param._grad:
        return entry
    track(param, core)
    return _by_array.get(id(array))


def forget_all() -> None:
    for entry in list(_by_parameter.values()):
        entry.release()
    _by_parameter.clear()
