"""Runs backward passes through MXNet's C API, and lists the leaves of an autograd graph.

MXNet has no function that lists the arrays to which a backward pass will write. It does list the
graph's variable nodes, as symbols, and `leaves_under` turns those back into arrays.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import mxnet as mx
from mxnet import nd
from mxnet.base import _LIB, check_call

from .arrays import History, history_by, new_handle
from .cached_ops import handles_of

#: Takes the arguments of `MXAutogradBackwardEx`, and raises if it fails.
BackwardFunction = Callable[..., int]

_Handle = ctypes.c_void_p
_WORD = ctypes.sizeof(_Handle)
#: `nnvm::NodeEntry`: a shared pointer to a node, and two 32-bit numbers.
_Entry = ctypes.c_char * (2 * _WORD + 8)
_READ_ONLY_INPUTS, _MUTATED_INPUTS = 1, 2
_RESULT = re.compile(rb"Op:(\S+), Name=(node_\d+)")
_mark_variables = _LIB.MXAutogradMarkVariables


def _value(argument: Any) -> Any:
    return getattr(argument, "value", argument)


def _shared(handle: Any) -> nd.NDArray:
    """A new NDArray with the same memory and autograd node as `handle`, which it does not own."""
    own = _Handle()
    check_call(_LIB.MXShallowCopyNDArray(_Handle(_value(handle)), ctypes.byref(own)))
    return nd.sparse._ndarray_cls(own)


class Pass(NamedTuple):
    """A call of `backward`, or of `autograd.grad` if it has `variables`."""

    heads: list[nd.NDArray]
    #: The gradient of each head. None means all ones, as for a loss.
    head_grads: list[Any]
    variables: list[nd.NDArray]
    retain_graph: bool = False
    create_graph: bool = False
    train_mode: bool = True

    @classmethod
    def from_c(cls, *arguments: Any) -> "Pass":
        count, heads, given, variable_count, variables, *flags = arguments[:8]
        head_grads = given if isinstance(given, ctypes.Array) else [None] * _value(count)
        return cls(
            [_shared(handle) for handle in heads],
            [_shared(handle) if handle else None for handle in head_grads],
            [_shared(variables[at]) for at in range(_value(variable_count))],
            *(bool(_value(flag)) for flag in flags),
        )

    def run(self, run: BackwardFunction) -> list[nd.NDArray]:
        """Runs the pass, and returns the gradients of `variables`."""
        results, stypes = ctypes.POINTER(_Handle)(), ctypes.POINTER(ctypes.c_int)()
        run(
            len(self.heads),
            handles_of(self.heads),
            handles_of(self.head_grads),
            len(self.variables),
            handles_of(self.variables),
            *map(ctypes.c_int, (self.retain_graph, self.create_graph, self.train_mode)),
            ctypes.byref(results),
            ctypes.byref(stypes),
        )
        found = [(_Handle(results[at]), stypes[at]) for at in range(len(self.variables))]
        return [nd.sparse._ndarray_cls(handle, stype=stype) for handle, stype in found]


def return_gradients(arguments: Sequence[Any], gradients: Sequence[nd.NDArray]) -> None:
    """Fills the output arguments of an `autograd.grad` call, whose caller will own the handles."""
    handles = (_Handle * len(gradients))(*map(new_handle, gradients))
    stypes = (ctypes.c_int * len(gradients))(
        *(nd.ndarray._storage_type(x.handle) for x in gradients)
    )
    # Assigning to `contents` makes the caller's pointer keep our C arrays alive.
    arguments[-2]._obj.contents = _Handle.from_buffer(handles)
    arguments[-1]._obj.contents = ctypes.c_int.from_buffer(stypes)


def _new_leaf() -> nd.NDArray:
    leaf, gradient = nd.zeros((1,), mx.cpu()), nd.empty((1,), mx.cpu())
    check_call(
        _mark_variables(1, handles_of([leaf]), (ctypes.c_uint * 1)(1), handles_of([gradient]))
    )
    return leaf


def free_graph(run: BackwardFunction, heads: list[nd.NDArray]) -> None:
    """Frees a retained graph, by running a backward pass that asks only for a dummy leaf."""
    leaf = _new_leaf()
    Pass([*heads, leaf], [None] * (len(heads) + 1), [leaf]).run(run)


@contextmanager
def _graph_of(heads: Sequence[nd.NDArray]) -> Iterator[Any]:
    """The autograd graph of `heads` as a C symbol. Raises MXNetError if one was not recorded."""
    symbols, graph = [_Handle() for _ in heads], _Handle()
    try:
        for head, symbol in zip(heads, symbols, strict=True):
            check_call(_LIB.MXAutogradGetSymbol(head.handle, ctypes.byref(symbol)))
        listed = (_Handle * len(symbols))(*symbols)
        check_call(_LIB.MXSymbolCreateGroup(len(symbols), listed, ctypes.byref(graph)))
        yield graph
    finally:
        for symbol in (*symbols, graph):
            _LIB.MXSymbolFree(symbol)


def _input_names(graph: Any, which: int) -> list[bytes]:
    count, names = ctypes.c_uint(), ctypes.POINTER(ctypes.c_char_p)()
    check_call(_LIB.NNSymbolListInputNames(graph, which, ctypes.byref(count), ctypes.byref(names)))
    return names[: count.value]


def _first_output(symbol: int) -> int:
    """The address of a symbol's first NodeEntry. A symbol is a `std::vector` of those."""
    return _Handle.from_address(symbol).value or 0


@functools.cache
def _entry_offset() -> int:
    """The byte offset of an NDArray's autograd node. We search for it, since builds differ."""
    leaf = _new_leaf()
    with _graph_of([leaf]) as graph:
        node = _Handle.from_address(_first_output(graph.value)).value
    for offset in range(0, 32 * _WORD, _WORD):
        if _Handle.from_address(leaf.handle.value + offset).value == node:
            return offset
    raise RuntimeError(
        "this build of MXNet stores its arrays in an unknown way, so the loss cannot be scaled "
        "automatically. Use amp.scale_loss."
    )


def _swap_entries(first: int, second: int) -> None:
    """Swaps the autograd nodes at two addresses. A swap leaves C++'s reference counts right."""
    one, other = _Entry.from_address(first), _Entry.from_address(second)
    one.raw, other.raw = other.raw, one.raw


def _as_array(symbol: int, holder: nd.NDArray) -> nd.NDArray:
    """Makes an NDArray that autograd takes for the leaf `symbol`. Its memory is the gradient's."""
    offset, gradient = _entry_offset(), _Handle()
    _swap_entries(_first_output(symbol), holder.handle.value + offset)
    check_call(_LIB.MXNDArrayGetGrad(holder.handle, ctypes.byref(gradient)))
    _swap_entries(holder.handle.value + offset, (gradient.value or 0) + offset)
    return nd.sparse._ndarray_cls(gradient)


def leaves_under(heads: Sequence[nd.NDArray]) -> dict[bytes, nd.NDArray]:
    """The autograd leaves that `heads` were computed from, by their node names.

    MXNet cannot return a leaf's own array, only its gradient buffer. So each result is that buffer
    with the leaf's autograd node: pass it to `autograd.grad` as a variable, and do not read it.
    """
    count, listed = ctypes.c_uint(), ctypes.POINTER(_Handle)()
    with _graph_of(heads) as graph:
        node_names = _input_names(graph, _READ_ONLY_INPUTS)
        check_call(
            _LIB.NNSymbolListInputVariables(
                graph, _READ_ONLY_INPUTS, ctypes.byref(count), ctypes.byref(listed)
            )
        )
        symbols = listed[: count.value]
    try:
        holder = nd.empty((1,), mx.cpu())
        return {
            node_name: _as_array(symbol, holder)
            for node_name, symbol in zip(node_names, symbols, strict=True)
            if history_by(node_name) is History.LEAF
        }
    finally:
        for symbol in symbols:
            _LIB.MXSymbolFree(_Handle(symbol))


def mutated_under(heads: Sequence[nd.NDArray]) -> set[bytes]:
    """The node names of the inputs that the graph writes to, such as running statistics."""
    with _graph_of(heads) as graph:
        return set(_input_names(graph, _MUTATED_INPUTS))


def results_under(heads: Sequence[nd.NDArray]) -> dict[bytes, bytes]:
    """Maps the name of each node in the autograd graph of `heads` to its operator."""
    # We parse the printed graph, because `get_internals` fails after `create_graph=True`.
    text = ctypes.c_char_p()
    with _graph_of(heads) as graph:
        check_call(_LIB.MXSymbolPrint(graph, ctypes.byref(text)))
    return {node_name: op for op, node_name in _RESULT.findall(text.value or b"")}


def requires_gradient(run: BackwardFunction, leaf: nd.NDArray) -> bool:
    """False for a leaf with `grad_req="null"`. MXNet shows that only by failing a trial pass."""
    try:
        Pass([leaf], [None], [leaf], retain_graph=True).run(run)
    except mx.MXNetError:
        return False
    return True
