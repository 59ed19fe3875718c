"""Quick access to a Parameter's arrays, and to the flag that says `backward` has written one.

The functions that a Trainer calls at each step loop with `map`, which runs no Python for each item.
"""

import ctypes
import functools
import mmap
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, count, repeat
from typing import Any

import numpy as np
from mxnet import nd
from mxnet import numpy as mxnp
from mxnet.base import _LIB
from mxnet.gluon import Constant, Parameter

from ... import _dtypes
from ..arrays import address_of, dtype_of

_LIBC = ctypes.CDLL(None)
#: `release_new_gradients` skips arrays of fewer elements, which are not worth a system call.
_FEWEST_RELEASED = 1 << 16


def classic(arrays: list[nd.NDArray]) -> list[nd.NDArray]:
    """Views of the arrays as `mx.nd` arrays, if they are `mx.np` arrays."""
    if arrays and isinstance(arrays[0], mxnp.ndarray):
        return [array.as_nd_ndarray() for array in arrays]
    return arrays


#: A parameter's arrays, one for each device, or None. A cast or a move makes a new list.
storage: Callable[[Parameter], list[nd.NDArray] | None] = operator.attrgetter("_data")
#: A parameter's gradients, or None. A cast, a move or a new `grad_req` makes a new list.
gradient_list: Callable[[Parameter], list[nd.NDArray] | None] = operator.attrgetter("_grad")
_request_of, _handle_of = operator.attrgetter("_grad_req"), operator.attrgetter("handle")


def shape_of(param: Parameter) -> Any:
    """A parameter's shape. Those of a SymbolBlock may have values and yet declare none."""
    return param._data[0].shape if param._data else param.shape


def weights_of(param: Parameter) -> list[nd.NDArray]:
    return classic(param._data or param._check_and_get(None, list))


def grads_of(param: Parameter) -> list[nd.NDArray]:
    return classic(param._grad or param.list_grad())


def weights_on(device: int, params: Sequence[Parameter], indices: list[int]) -> list[nd.NDArray]:
    """The arrays on one device of the parameters at `indices`, which must be initialised."""
    return _on(device, map(storage, map(params.__getitem__, indices)))


def grads_on(device: int, params: Sequence[Parameter], indices: list[int]) -> list[nd.NDArray]:
    return _on(device, map(gradient_list, map(params.__getitem__, indices)))


def _on(device: int, lists: Iterable[Any]) -> list[nd.NDArray]:
    return classic(list(map(operator.itemgetter(device), lists)))


def show_grads(param: Parameter, arrays: list[nd.NDArray]) -> Callable[[], None]:
    """Makes `param.grad()` return `arrays`, and returns a function that undoes that.

    `backward` still writes to the original gradients.
    """
    # Change the list in place: the Trainer takes a new list to mean a cast, a move or a freeze.
    shown, originals = param._grad, list(param._grad)
    is_numpy = isinstance(originals[0], mxnp.ndarray)
    shown[:] = [array.as_np_ndarray() for array in arrays] if is_numpy else arrays
    return functools.partial(shown.__setitem__, slice(None), originals)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    try:
        return _dtypes.name_of(dtype)
    except ValueError:
        return _dtypes.FLOAT32


def parameter_dtype(param: Parameter) -> str:
    return _dtype_name(param._dtype)


def parameter_dtypes(params: Iterable[Parameter]) -> set[str]:
    return {_dtype_name(dtype) for dtype in set(map(operator.attrgetter("_dtype"), params))}


def trainable(params: Sequence[Parameter]) -> list[int]:
    return list(compress(count(), map({"write", "add"}.__contains__, map(_request_of, params))))


def accumulate(params: Sequence[Parameter]) -> bool:
    """Whether any of the parameters has `grad_req="add"`."""
    return "add" in map(_request_of, params)


#: The gradients that `backward` has written, keyed by (parameter index, device index). The value
#: is the parameter's gradient list at that time, so that we notice if it has been replaced since.
Fresh = dict[tuple[int, int], list[nd.NDArray]]


@functools.lru_cache(16)
def _places(indices: tuple[int, ...], lengths: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(i, device) for i, n in zip(indices, lengths, strict=True) for device in range(n)]


def take_fresh(params: Sequence[Parameter]) -> Fresh:
    """Finds the gradients that `backward` has written since the last call, and clears the flags."""
    gradients = list(map(gradient_list, params))
    arrays: list[Any] = list(map(storage, compress(params, gradients)))
    places = _places(tuple(compress(count(), gradients)), tuple(map(len, arrays)))
    handles = list(map(_handle_of, chain.from_iterable(arrays)))
    flags = (ctypes.c_int * len(handles))()
    pointers = map(ctypes.byref, repeat(flags), count(0, ctypes.sizeof(ctypes.c_int)))
    list(map(_LIB.MXNDArrayGetGradState, handles, pointers))
    list(map(_LIB.MXNDArraySetGradState, compress(handles, flags[:]), repeat(0)))
    lists: Any = map(gradients.__getitem__, map(operator.itemgetter(0), places))
    return dict(compress(zip(places, lists, strict=True), flags[:]))


def still_fresh(params: Sequence[Parameter], fresh: Fresh) -> Fresh:
    return {place: grads for place, grads in fresh.items() if params[place[0]]._grad is grads}


def mark_fresh(params: Sequence[Parameter], positions: Iterable[tuple[int, int]]) -> None:
    for index, device in positions:
        params[index]._data[device]._fresh_grad = True


def trainer_of(param: Parameter) -> Any:
    """The trainer that was last built with `param`, or None."""
    return param._trainer


def is_buffer(param: Parameter) -> bool:
    """True for a parameter declared with `differentiable=False`, like a buffer in PyTorch."""
    return not param._differentiable


def is_constant(param: Parameter) -> bool:
    return isinstance(param, Constant)


def host_view(array: nd.NDArray, find: Callable[[nd.NDArray], int] = address_of) -> np.ndarray:
    """A NumPy view of a dense CPU array. It is valid until the array is next written."""
    dtype = _dtypes.for_numpy(dtype_of(array))
    memory = (ctypes.c_char * (array.size * dtype.itemsize)).from_address(find(array))
    # The view keeps `memory` alive, and `memory` must keep the NDArray alive.
    vars(memory)["owner"] = array
    return np.frombuffer(memory, dtype).reshape(array.shape)


def release_new_gradients(param: Parameter) -> None:
    """Returns the pages of newly zeroed gradients to the operating system.

    They still read as zeros, and use memory again only when written, which inference never does.
    """
    for array in param._grad or ():
        is_plain = array.stype == "default" and array.context.device_type == "cpu"
        if is_plain and array.size >= _FEWEST_RELEASED and dtype_of(array) in _dtypes.FLOATS:
            values = host_view(array)
            skip = -values.ctypes.data % mmap.PAGESIZE
            start = ctypes.c_void_p(values.ctypes.data + skip)
            length = (values.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
            _LIBC.madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def is_sparse(param: Parameter) -> bool:
    return param._stype != "default" or param._grad_stype != "default"


def fresh_gradients(param: Parameter) -> list[nd.NDArray]:
    """The gradients that `backward` has written, and no step has used."""
    return [x.grad for x in param._data or () if param._grad and x._fresh_grad]


def existing(params: Any, name: str) -> Parameter | None:
    """What `params.get(name)` would find, in that ParameterDict or in the one that it shares."""
    return params._get_impl(params.prefix + name)
