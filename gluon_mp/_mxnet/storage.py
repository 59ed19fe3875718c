"""The memory behind an NDArray, by the layout of MXNet's C++ classes (include/mxnet/ndarray.h).

An NDArray begins with a `shared_ptr` to its `Chunk`, which all its views share.
"""

import ctypes
import operator
from collections.abc import Callable, Iterable
from typing import Any

from mxnet import nd
from mxnet.base import _LIB, check_call

_WORD = ctypes.sizeof(ctypes.c_void_p)
_value_of = operator.attrgetter("value")
#: NDArray::Chunk::Reorder2Default, which only a build with oneDNN has.
MAKE_PLAIN = "_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv"
#: A Chunk has its allocation, a vector, oneDNN's `shared_ptr`, the engine's variable, and then
#: the flag for memory that it does not own.
VARIABLE_OFFSET = _WORD * (4 + 3 + 2 * hasattr(_LIB, MAKE_PLAIN))
_BORROWED_OFFSET = VARIABLE_OFFSET + _WORD

#: Maps the address of each Chunk exported through DLPack to its buffer's address and size. We are
#: not told when a Chunk is freed, so those two tell it apart from a new Chunk at the same address.
_exported: dict[int, bytes] = {}
#: Each is called with a Chunk's address when that Chunk is first exported.
on_export: list[Callable[[int], None]] = []


class _Fields(ctypes.Structure):
    """The first members of a C++ NDArray. Reading one is several times as quick as a C call."""

    _fields_ = (
        ("chunk", ctypes.c_size_t),
        ("reference_counts", ctypes.c_size_t),
        ("rank", ctypes.c_int),
        ("heap_size", ctypes.c_int),
        ("sizes", ctypes.c_int64 * 4),  # a longer shape is on the heap
        ("heap", ctypes.c_size_t),
        ("byte_offset", ctypes.c_size_t),
        ("dtype", ctypes.c_int),
        ("is_reused", ctypes.c_bool),
        ("storage_type", ctypes.c_int),
        ("node", ctypes.c_size_t),  # in autograd's graph; its first member is its operator, or null
    )


fields_at = _Fields.from_address
word_at = ctypes.c_size_t.from_address


class AutogradNodes:
    """Reads the autograd nodes of many arrays without a loop in Python. Keep the arrays alive."""

    def __init__(self, arrays: Iterable[nd.NDArray]) -> None:
        self._nodes = [word_at(x.handle.value + _Fields.node.offset) for x in arrays]

    def has_computed(self) -> bool:
        """Whether a recorded operator has written any of the arrays."""
        return any(map(word_at, filter(None, map(_value_of, self._nodes))))


def short_shape(array: nd.NDArray) -> tuple[int, ...] | None:
    """The shape if it has one to four axes and is not empty. MXNet's mode decides other shapes."""
    fields = fields_at(array.handle.value)
    if fields.chunk and 0 < fields.rank <= 4 and min(sizes := fields.sizes[: fields.rank]) > 0:
        return tuple(sizes)
    return None


def have_one_short_shape(first: int, second: int) -> bool:
    """True if the arrays with these handles have the same shape, of one to four axes."""
    a, b = fields_at(first), fields_at(second)
    return bool(0 < a.rank == b.rank <= 4 and a.sizes[: a.rank] == b.sizes[: a.rank])


def _allocation(chunk: int) -> bytes:
    return ctypes.string_at(chunk, 2 * _WORD)


def chunk_of(handle: Any) -> int:
    return ctypes.c_void_p.from_address(getattr(handle, "value", handle)).value or 0


def is_shared_outside(array: nd.NDArray) -> bool:
    """Whether another library has its memory, and so can write to it unseen by MXNet's engine."""
    chunk = chunk_of(array.handle)
    is_exported = chunk in _exported and _exported[chunk] == _allocation(chunk)
    return is_exported or ctypes.c_bool.from_address(chunk + _BORROWED_OFFSET).value


def holders_of(array: nd.NDArray) -> int:
    """How many NDArrays share this array's memory, counting autograd's and queued operators'."""
    return ctypes.c_int.from_address(fields_at(array.handle.value).reference_counts + _WORD).value


def write_count(array: nd.NDArray) -> int:
    """How many writes to this array's memory the engine has run. It first waits for queued ones."""
    check_call(_LIB.MXNDArrayWaitToRead(array.handle))
    variable = ctypes.c_size_t.from_address(chunk_of(array.handle) + VARIABLE_OFFSET).value
    return ctypes.c_size_t.from_address(variable + _WORD).value  # engine::Var::version_


def exchange(a: nd.NDArray, b: nd.NDArray) -> None:
    """Swaps the memory of two dense arrays of one shape and dtype, and not their autograd nodes."""
    first, second = (fields_at(x.handle.value) for x in (a, b))
    for name in "chunk", "reference_counts", "byte_offset":
        one, other = getattr(first, name), getattr(second, name)
        setattr(first, name, other)
        setattr(second, name, one)


def _note_export(handle: Any, result: Any) -> int:
    status, chunk = int(_export(handle, result)), chunk_of(handle)
    if not status and chunk and _exported.get(chunk) != _allocation(chunk):
        _exported[chunk] = _allocation(chunk)
        for listener in on_export:
            listener(chunk)
    return status


# This patch is installed at import, since a program may export an array before `amp.init`.
_export, _LIB.MXNDArrayToDLPack = _LIB.MXNDArrayToDLPack, _note_export
