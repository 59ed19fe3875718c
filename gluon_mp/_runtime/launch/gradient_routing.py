"""Decides how the gradient of each array reaches that array, for every front end.

MXNet's extension ABI drops `grad_req`, so the native core would overwrite a gradient that it has to
add to. MXNet also sums the gradients of an array's uses in the array's dtype, and for bfloat16 that
loses bits and, without AVX-512, takes 280 ns an element. Each use takes one of these routes:

| The array is | Route |
|---|---|
| a result of other operators | unchanged: MXNet gives the core a new array, and does any sum |
| a `Leaf`, whose `grad_req` is known | direct: the program is compiled to write or to add |
| data that `attach_grad` has recently given "write" | direct as well |
| a 16-bit Parameter, from its second use | to a float32 leaf, its "tap", which sums the uses |
| any other array with a gradient | through a stock copy, whose backward kernel obeys `grad_req` |

The route depends only on the array and on the current recording, and every route is right for any
number of backward passes.
"""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mxnet import autograd, nd

from ..._arrays.casts import cast, copy_if_leaf, is_native
from ..._dtypes import FLOAT32, HALVES
from ..._ir.annotations import ADDS
from ..._ir.graph import VARIABLE, Graph, Node, Value
from ..._mxnet import storage
from ..._mxnet.arrays import (
    address_of,
    dtype_of,
    invoke,
    node_name_of,
    node_names_under,
    unrecorded,
)
from ..._native import program
from ..._native.cudnn import library as cudnn

#: Maps the autograd node of each tap to the weight whose gradient the tap collects.
_taps: weakref.WeakValueDictionary[bytes, "Leaf"] = weakref.WeakValueDictionary()
#: The gradient arrays that the core adds to, by address; and those of them whose `Leaf` is dead.
_added: dict[int, nd.NDArray] = {}
_retired: set[int] = set()
#: The autograd nodes of the latest arrays with `grad_req="write"`. Older ones go through a copy.
_overwritten: deque[bytes] = deque(maxlen=16)


class _Recording(threading.local):
    def __init__(self) -> None:
        #: The autograd nodes of the 16-bit Parameters used since this thread's last backward pass.
        self.used: set[bytes] = set()


_recording = _Recording()


class Leaf:
    """An autograd leaf whose `grad_req` we know. Each `attach_grad` makes a new one."""

    def __init__(
        self, array: nd.NDArray, node_name: bytes, request: str, is_parameter: bool
    ) -> None:
        self.array, self.node_name, self.adds = array, node_name, request == "add"
        self.gradient = array.grad
        #: Whether a recorded graph uses `tap`, and its backward pass has not run yet.
        self.is_awaited = False
        #: Keeps the patches installed for that pass, if `amp.reset` is called before it.
        self.patches: Any = None
        is_ours = is_native(array) and self.gradient.stype == "default"
        self.can_be_tapped = is_ours and is_parameter and dtype_of(array) in HALVES
        if self.adds and is_ours:
            # If the array has several uses, MXNet gives the core a temporary to overwrite instead
            # of the gradient to add to. The core tells the two apart by this registered address.
            address = address_of(self.gradient)
            if address not in _added:
                _added[address] = self.gradient.detach()
                program.register_buffer(address, accumulates=True)
            _retired.discard(address)
            weakref.finalize(self, _retired.add, address)
            release_retired()

    @functools.cached_property
    def tap(self) -> nd.NDArray:
        """A float32 leaf in whose gradient MXNet sums this weight's uses. Its values are not read.

        It is made once and reused, because autograd never frees a leaf.
        """
        tap, gradient = (nd.empty(self.array.shape, self.array.context) for _ in range(2))
        autograd.mark_variables(tap, gradient, "write")
        _taps[node_name_of(tap)] = self
        return tap

    def tapped(self) -> nd.NDArray:
        """An array on the weight's own memory, whose gradient goes to `tap`."""
        attrs = program.one_layer("tap", FLOAT32, dtype_of(self.array))
        result = invoke(program.OPERATOR, [self.tap], **attrs)
        storage.exchange(result, self.array.detach())
        self.is_awaited = True
        return result


def release_retired() -> None:
    """Unregisters the gradients of dead `Leaf`s, except those that a recorded graph still holds."""
    for address in list(_retired):
        gradient = _added.get(address)
        if gradient is None or storage.holders_of(gradient) == 1:
            _retired.discard(address)
            if _added.pop(address, None) is not None:
                program.forget_buffer(address)


def note_requests(handles: Sequence[int], requests: Sequence[int]) -> None:
    """Called after `attach_grad`, with MXNet's code for each array's `grad_req`."""
    write = 1
    _overwritten.extend(
        node_name_of(x) for x, code in zip(handles, requests, strict=True) if code == write
    )


def to_cast(x: nd.NDArray, leaf: Leaf | None) -> nd.NDArray:
    """Routes the gradient of a weight that is about to be cast for a stock operator."""
    return leaf.tapped() if leaf and leaf.can_be_tapped else copy_if_leaf(x)


def to_graph(x: nd.NDArray, leaf: Leaf | None) -> nd.NDArray:
    """Routes the gradient of a compiled graph's input. Returns the array to pass in its place."""
    if leaf is None:
        if dtype_of(x) == FLOAT32 and node_name_of(x) in _overwritten:
            return x
        routed = copy_if_leaf(x)
        if routed is not x and x.stype == "default":
            storage.exchange(routed, x.detach())  # so that backward rereads `x`, as stock's does
        return routed
    if leaf.can_be_tapped:
        if leaf.node_name in _recording.used:
            return leaf.tapped()
        _recording.used.add(leaf.node_name)
    return x


def tappable(leaves: Iterable[Leaf | None]) -> frozenset[bytes]:
    """The autograd nodes of the leaves for which `to_graph` is direct only at their first use."""
    return frozenset(leaf.node_name for leaf in leaves if leaf and leaf.can_be_tapped)


def claim_first_use(node_names: frozenset[bytes]) -> bool:
    """`to_graph` for all these leaves at once. Does nothing and is False if one has been used."""
    if is_first := _recording.used.isdisjoint(node_names):
        _recording.used |= node_names
    return is_first


@contextmanager
def with_values(
    x: nd.NDArray, values: nd.NDArray, wants_gradient: bool, is_parameter: bool, graph: Graph
) -> Iterator[nd.NDArray]:
    """Yields the array to pass to `graph` for an input `x` overwritten while deferred.

    The forward pass reads the old `values`. The gradient goes to `x`, and a backward pass that
    reads its operand again reads `x`, as stock's does.
    """
    routed = invoke("_copy", [x]) if wants_gradient else x.detach()
    storage.exchange(routed, values.detach())
    yield routed
    # Stock's RNN keeps pointers into its inputs for the backward pass, so `values` must stay.
    if any(node.op == "RNN" for node in graph.nodes):
        return
    # A trace copies data in another library's memory even if nothing writes to it. Such data keeps
    # the copy, since the core would see the swap of storage as a write, and raise in backward.
    if autograd.is_recording() and (is_parameter or not storage.is_shared_outside(x)):
        storage.exchange(routed, x.detach())
        # Autograd saves an input's storage at each operator call. This cheap call updates that.
        invoke("shape_array", [routed])


def with_additions(graph: Graph, names: Collection[str]) -> Graph:
    """Annotates the inputs with `grad_req="add"`, so that the core adds to their gradients."""

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        is_added = node.op == VARIABLE and node.name in names
        return node.replace(attrs={**node.attrs, ADDS: "1"}).results if is_added else None

    return graph.rewrite(rule) if names else graph


def allows_static_memory(lowered: Graph) -> bool:
    """False if `static_alloc` would give wrong gradients.

    With that flag, MXNet asks each reader of a value that has many to add to one gradient buffer.
    Our operators are not told of that request, and would overwrite the buffer.
    """
    most, uses = int(os.environ.get("MXNET_EXEC_INPLACE_GRAD_SUM_CAP", 8)), lowered.uses
    ours = program.OPERATOR, cudnn.OPERATOR
    inputs = (value for node in lowered.nodes if node.op in ours for value in node.inputs)
    return not any(value.node.wants_gradient and uses[value] >= most for value in inputs)


def owner_of(node_name: bytes) -> Leaf | None:
    """The weight whose tap is this autograd node; None if the node is no tap."""
    return _taps.get(node_name)


def begin_backward() -> bool:
    """Called before each backward pass. Returns whether the pass needs `around_backward`."""
    _recording.used.clear()
    if _retired:
        release_retired()
    return bool(_taps)


def around_backward(
    run: Callable[[Sequence[Any]], list[nd.NDArray]],
    heads: Sequence[Any],
    variables: Sequence[Any],
    retains: bool,
) -> list[nd.NDArray]:
    """Runs a backward pass, and adds each tap's gradient to its weight's.

    Args:
        run: Given the handles of variables, returns their gradients. Given none, it writes or adds
            to each leaf's own gradient.
        heads: The handles from which the pass starts.
        variables: The handles that `autograd.grad` was given; none for `backward`.
        retains: Whether the graph is kept for another pass.
    """
    reached = node_names_under(heads)
    tapped = {leaf.node_name: leaf for node_name in reached if (leaf := _taps.get(node_name))}
    if not tapped:
        return run(variables)
    for leaf in () if retains else tapped.values():
        leaf.is_awaited, leaf.patches = False, None
    if not variables:
        run(())
        for leaf in tapped.values():
            keeps = leaf.adds or leaf.node_name in reached
            _sum([leaf.tap.grad, *[leaf.gradient] * keeps], leaf.gradient)
            if node_name_of(leaf.array) == leaf.node_name:
                leaf.array._fresh_grad = True
        return []
    # MXNet refuses a variable that the heads do not reach, so only the reached ones are asked for.
    leaves = [tapped.get(node_name_of(handle)) for handle in variables]
    groups = [
        [leaf.tap.handle, *[handle] * (leaf.node_name in reached)] if leaf else [handle]
        for handle, leaf in zip(variables, leaves, strict=True)
    ]
    found = iter(run([handle for group in groups for handle in group]))
    parts = [[next(found) for _ in group] for group in groups]
    return [
        _sum(each, nd.empty(leaf.array.shape, leaf.array.context, leaf.array.dtype))
        if leaf
        else each[0]
        for each, leaf in zip(parts, leaves, strict=True)
    ]


def _sum(parts: Sequence[nd.NDArray], out: nd.NDArray) -> nd.NDArray:
    with unrecorded():
        wide = [x if dtype_of(x) == FLOAT32 else cast(x, FLOAT32) for x in parts]
        total = wide[0] if len(wide) == 1 else invoke("elemwise_add", wide)
        return cast(total, dtype_of(out), out)


def reset() -> None:
    _recording.used.clear()
    release_retired()
