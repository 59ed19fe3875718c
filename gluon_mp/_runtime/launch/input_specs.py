"""Describes a graph's inputs for the compile cache, and caches that description for parameters.

Reading an array's dtype, shape or place in autograd takes a C call each, which is too slow to do
for every parameter at every step. Dtype, shape and device cannot change, so they are read once.
The rest is read again when `grad_req`, a `keep_fp32` or `recompute` flag, or any gradient changes.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mxnet import Context, nd
from mxnet.gluon import Parameter

from ..._dtypes import FLOATS
from ..._ir.graph import Role
from ..._mxnet import patches, storage
from ..._mxnet.arrays import (
    History,
    address_of,
    dtype_of,
    history_by,
    history_of,
    is_gradient_node,
    node_name_of,
)
from ..._mxnet.gluon import blocks, buffers
from ..._native import program
from .. import block_flags
from . import gradient_routing
from .gradient_routing import Leaf


@dataclass(frozen=True, eq=False)
class InputSpec:
    """All that a compiled graph depends on, of one input. Interned, so it compares by identity."""

    dtype: str
    rank: int
    role: Role
    wants_gradient: bool
    is_sparse: bool
    is_recomputed: bool
    #: Whether the graph must add to the input's gradient, for `grad_req="add"`.
    adds: bool


_interned = functools.cache(InputSpec)
#: Several threads may use an array for the first time at once, and only one may register it.
_registering = threading.RLock()
#: The arrays of Parameters and of executors, by `id`.
tracked_arrays: dict[int, "TrackedArray"] = {}
#: The Parameters whose arrays are tracked. Each has one array for each device.
parameters: weakref.WeakKeyDictionary[Parameter, list["TrackedArray"]] = weakref.WeakKeyDictionary()
_versions = itertools.count(1)
#: The C handles of the arrays that are tracked.
_handles: set[int] = set()
#: Changes whenever a tracked array's spec may have.
version = 0


def note_change() -> None:
    """Outdates every cached spec."""
    global version
    version = next(_versions)


def note_new_gradients(handles: Iterable[int]) -> None:
    """Called when the arrays with these C handles may have got new gradient buffers."""
    if not _handles.isdisjoint(handles):
        note_change()


class TrackedArray:
    """An array that lasts from step to step, with its cached spec.

    Its address is registered with the native core, which may then cache the packed weight. This
    object keeps the array alive, so that no other array gets a registered address.
    """

    def __init__(self, array: nd.NDArray, is_sparse: bool) -> None:
        self.array, self.is_sparse = array, is_sparse
        _handles.add(array.handle.value)
        self.dtype, self.shape = dtype_of(array), array.shape
        self.context: Context = array.context
        #: Whether another library can write to its memory without MXNet's engine knowing.
        self.is_shared_outside = not is_sparse and storage.is_shared_outside(array)
        #: Its gradient buffer and `grad_req`; None if it has none, or they are not certain.
        self.leaf: Leaf | None = None
        #: For a weight in eager code: each (autograd's mode, data's shape) that is faster in stock.
        self.slower_at: set[tuple[tuple[bool, bool], tuple[int, ...]]] = set()
        self._node_name: bytes | None = None
        #: The cache key of `_spec`.
        self._key: Any = None
        #: The address that is registered with the core; 0 if the core must not cache this array.
        self._address: int | None = None

    def role(self) -> Role:
        raise NotImplementedError

    def is_recomputed(self) -> bool:
        return False

    def request(self, node_name: bytes) -> str | None:
        """The `grad_req` of the autograd node `node_name`, or None if that is not certain."""
        raise NotImplementedError

    def declared_request(self) -> str | None:
        """The `grad_req` attribute of its Parameter, on which `role` depends."""
        return None

    def spec(self, recording: bool) -> InputSpec:
        key = recording, block_flags.version, version, self.declared_request()
        if key == self._key:
            return self._spec
        if self._address is None:
            self._register()
        wants_gradient = False
        if recording:
            is_constant = history_of(self.array) is History.CONSTANT
            node_name = b"null" if is_constant else node_name_of(self.array)
            if node_name != self._node_name:
                request = self.request(node_name) if history_by(node_name) is History.LEAF else None
                is_parameter = isinstance(self, _ParameterArray)
                self.leaf = Leaf(self.array, node_name, request, is_parameter) if request else None
                self._node_name = node_name
            wants_gradient = bool(self.leaf) or history_by(node_name) is not History.CONSTANT
        self._spec: InputSpec = _interned(
            self.dtype,
            len(self.shape),
            self.role(),
            wants_gradient,
            self.is_sparse,
            self.is_recomputed(),
            bool(recording and self.leaf and self.leaf.adds),
        )
        # A recorded in-place write gives a non-leaf array a history, and changes nothing in `key`.
        self._key = key if self.leaf or not recording else None
        return self._spec

    def _register(self) -> None:
        # The core reuses a packed weight for as long as the engine counts no write to the array.
        # The engine cannot count another library's writes, or another process's to shared memory.
        is_counted = self.context.device_type != "cpu_shared" and not self.is_shared_outside
        is_ours = not self.is_sparse and self.dtype in FLOATS and self.context.device_type != "gpu"
        address = address_of(self.array) if is_ours and is_counted and program.core() else 0
        with _registering:
            if self._address is None:
                if address:
                    program.register_buffer(address, accumulates=False)
                self._address = address

    def forget_packed(self) -> None:
        address, self._address, self._key = self._address, None, None
        if address:
            program.forget_buffer(address)

    def release(self) -> None:
        if tracked(self.array) is self:
            del tracked_arrays[id(self.array)]
        _handles.discard(self.array.handle.value)
        self.forget_packed()
        self.leaf = self._node_name = None


class _ParameterArray(TrackedArray):
    def __init__(self, array: nd.NDArray, param: Parameter) -> None:
        super().__init__(array, buffers.is_sparse(param))
        self.parameter = weakref.ref(param, lambda _: self.release())

    def role(self) -> Role:
        return role_of(self.parameter())

    def declared_request(self) -> str | None:
        return getattr(self.parameter(), "grad_req", None)

    def is_recomputed(self) -> bool:
        return block_flags.is_recomputed(self.parameter())

    def request(self, node_name: bytes) -> str | None:
        # After `param.data().attach_grad()`, the array has a gradient buffer and a `grad_req` that
        # the Parameter does not know of.
        param: Any = self.parameter()
        gradients = buffers.gradient_list(param) or ()
        is_own = any(is_gradient_node(node_name_of(gradient), node_name) for gradient in gradients)
        return param.grad_req if is_own else None


def role_of(param: Parameter | None) -> Role:
    """The role of a Parameter's array in a graph. `param` is None once it has been collected."""
    if param is None or buffers.is_constant(param):
        return Role.CONSTANT
    if blocks.is_kept(param):
        return Role.KEPT
    return Role.FROZEN if param.grad_req == "null" else Role.WEIGHT


def track(param: Parameter, array: nd.NDArray) -> None:
    """Tracks an array that `param.data()` has returned, and releases those that it has replaced."""
    if id(array) in tracked_arrays:
        return
    siblings: list[TrackedArray] = []
    for old in parameters.get(param, ()):
        if any(old.array is current for current in buffers.storage(param) or ()):
            siblings.append(old)
        else:
            old.release()
    entry = tracked_arrays.setdefault(id(array), _ParameterArray(array, param))
    parameters[param] = [*siblings, entry]


def tracked(array: nd.NDArray) -> TrackedArray | None:
    return tracked_arrays.get(id(array))


def parameter_of(array: nd.NDArray) -> Parameter | None:
    entry = tracked(array)
    return entry.parameter() if isinstance(entry, _ParameterArray) else None


def wants_gradient(array: nd.NDArray) -> bool:
    """Like PyTorch's `requires_grad`. Call it only while autograd is recording."""
    return history_of(array) is not History.CONSTANT


def spec_of(array: nd.NDArray, recording: bool, role: Role) -> InputSpec:
    """The spec of any array. `role` applies only if the array is not tracked."""
    if entry := tracked_arrays.get(id(array)):
        return entry.spec(recording)
    wanted, fields = recording and wants_gradient(array), storage.fields_at(array.handle.value)
    rank = fields.rank if fields.rank > 0 else array.ndim
    return _interned(dtype_of(array), rank, role, wanted, fields.storage_type > 0, False, False)


def _before_dlpack_export(chunk: int) -> None:
    for entry in list(tracked_arrays.values()):
        if storage.chunk_of(entry.array.handle) == chunk:
            entry.is_shared_outside = True
            entry.forget_packed()
            note_change()


storage.on_export.append(_before_dlpack_export)


def forget_all() -> None:
    """Stops tracking arrays, for `amp.reset`. Call it before the patches are removed.

    A recorded graph may still need the patches to deliver a weight's gradient. Such a weight stays
    tracked, and keeps the patches installed, until that backward pass has run.
    """
    for entry in list(tracked_arrays.values()):
        if entry.leaf and entry.leaf.is_awaited:
            entry.leaf.patches = patches.installed.hold_all()
            entry.forget_packed()
        else:
            entry.release()
    for param, entries in list(parameters.items()):
        entries[:] = [entry for entry in entries if entry.leaf]
        if not entries:
            del parameters[param]
    gradient_routing.reset()
    note_change()
