"""What is known of a graph's inputs, and of Parameters' arrays most of all.

An array's dtype, shape and device cannot change. Its other facts are found again whenever its
`grad_req`, `runtime.revision` or `runtime.markings` has, and at each recorded use if it is no leaf.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

from mxnet import Context, nd
from mxnet.gluon import Parameter

from .._dtypes import FLOATS
from .._graph.graph import Role
from .._mxnet import blocks, buffers
from .._mxnet.arrays import (
    History,
    address_of,
    dtype_of,
    history_by,
    history_of,
    is_gradient_mark,
    mark_of,
    wait_for_writers,
)
from .._native import program
from .recomputation import is_recomputed
from .state import runtime


@dataclass(frozen=True, eq=False)
class Facts:
    """What a compiled form depends on, of one input. Equal facts are one object."""

    dtype: str
    rank: int
    role: Role
    wants_gradient: bool
    is_sparse: bool
    is_recomputed: bool


facts = functools.cache(Facts)


class Known:
    """An array that lasts from step to step, with what the native core has been told of it.

    It holds the arrays whose addresses it has registered, so that those are not used again.
    """

    def __init__(self, array: nd.NDArray, is_sparse: bool) -> None:
        self.array, self.is_sparse = array, is_sparse
        self.dtype, self.shape = dtype_of(array), array.shape
        self.context: Context = array.context
        #: Whether one recording has used it twice.
        self.is_shared = False
        #: Whether the core knows for certain if it is to write its gradient or to add to it.
        self.is_direct = False
        self._mark: bytes | None = None
        #: All that its facts depended on when they were last found.
        self._state: Any = None
        self._registered: dict[bool, tuple[nd.NDArray, int]] = {}

    def role(self) -> Role:
        raise NotImplementedError

    def is_recomputed(self) -> bool:
        return False

    def request(self, mark: bytes) -> str | None:
        """The `grad_req` that came with this mark of autograd's, or None if that is not certain."""
        raise NotImplementedError

    def asks_for(self) -> str | None:
        """The `grad_req` that its role depends on."""
        return None

    def facts(self, recording: bool) -> Facts:
        state = recording, runtime.revision, runtime.markings, self.asks_for()
        if state == self._state:
            return self._facts
        if False not in self._registered:
            self._register(self.array, accumulates=False)
        wants_gradient = False
        if recording:
            mark = mark_of(self.array)
            if mark != self._mark:
                self._follow(mark)
            wants_gradient = self.is_direct or history_by(mark) is not History.CONSTANT
        self._facts: Facts = facts(
            self.dtype,
            len(self.shape),
            self.role(),
            wants_gradient,
            self.is_sparse,
            self.is_recomputed(),
        )
        # An array that is no leaf can become a recorded result, with no new mark.
        self._state = state if self.is_direct or not recording else None
        return self._facts

    def _follow(self, mark: bytes) -> None:
        request = self.request(mark) if history_by(mark) is History.LEAF else None
        self._mark, self.is_direct = mark, request is not None
        self._forget(accumulates=True)
        if request == "add":
            self._register(self.array.grad, accumulates=True)

    def _register(self, array: nd.NDArray, accumulates: bool) -> None:
        # Other processes write to shared memory, and the engine does not count those writes.
        is_counted = self.context.device_type != "cpu_shared" and runtime.trusts_versions
        is_ours = not self.is_sparse and self.dtype in FLOATS and self.context.device_type != "gpu"
        core = program.core() if is_ours and (accumulates or is_counted) else None
        address = address_of(array) if core else 0
        if core:
            core.gmp_register_buffer(address, accumulates)
        self._registered[accumulates] = array, address

    def _forget(self, accumulates: bool) -> None:
        array, address = self._registered.pop(accumulates, (None, 0))
        if address:
            if accumulates:  # a backward pass that is still queued has to find it registered
                wait_for_writers(array)
            program.forget_buffer(address)

    def forget_values(self) -> None:
        self._state = None
        self._forget(accumulates=False)

    def release(self) -> None:
        if runtime.known.get(id(self.array)) is self:
            del runtime.known[id(self.array)]
        self.forget_values()
        self._forget(accumulates=True)


class _OfParameter(Known):
    def __init__(self, array: nd.NDArray, param: Parameter) -> None:
        super().__init__(array, buffers.is_sparse(param))
        self.parameter = weakref.ref(param, lambda _: self.release())

    def role(self) -> Role:
        param = self.parameter()
        if param is None or buffers.is_constant(param):
            return Role.CONSTANT
        if blocks.is_kept(param):
            return Role.KEPT
        return Role.FROZEN if param.grad_req == "null" else Role.WEIGHT

    def asks_for(self) -> str | None:
        return getattr(self.parameter(), "grad_req", None)

    def is_recomputed(self) -> bool:
        return is_recomputed(self.parameter())

    def request(self, mark: bytes) -> str | None:
        # `attach_grad` gives the array another gradient and request, behind its Parameter's back.
        param: Any = self.parameter()
        gradients = buffers.gradient_list(param) or ()
        is_own = any(is_gradient_mark(mark_of(gradient), mark) for gradient in gradients)
        return param.grad_req if is_own else None


def note(param: Parameter, array: nd.NDArray) -> None:
    """Takes note of an array that `param` has handed out, and lets go of those that it replaced."""
    if id(array) in runtime.known:
        return
    siblings: list[Known] = []
    for old in runtime.parameters.get(param, ()):
        if any(old.array is current for current in buffers.storage(param) or ()):
            siblings.append(old)
        else:
            old.release()
    runtime.known[id(array)] = entry = _OfParameter(array, param)
    runtime.parameters[param] = [*siblings, entry]


def parameter_of(array: nd.NDArray) -> Parameter | None:
    entry = runtime.known.get(id(array))
    return entry.parameter() if isinstance(entry, _OfParameter) else None


def known(array: nd.NDArray) -> Known | None:
    return runtime.known.get(id(array))


def wants_gradient(array: nd.NDArray) -> bool:
    """For use while recording."""
    return history_of(array) is not History.CONSTANT


def facts_of(array: nd.NDArray, recording: bool, role: Role) -> Facts:
    """`role` is for an array that is not known."""
    if entry := runtime.known.get(id(array)):
        return entry.facts(recording)
    wanted = recording and wants_gradient(array)
    return facts(dtype_of(array), array.ndim, role, wanted, array.stype != "default", False)


def distrust_versions() -> None:
    """From now on, every weight is packed at each use."""
    runtime.trusts_versions = False
    for entry in list(runtime.known.values()):
        entry.forget_values()


def forget_all() -> None:
    for entry in list(runtime.known.values()):
        entry.release()
    runtime.parameters.clear()
