"""What executors share when stock lets them share memory: reshaped ones, and a Module's buckets.

A Module binds a new executor for each new input shape. Sharing the compiled graphs, and the weights
with their packed copies, makes that as cheap as a new shape is for a hybridized Block. MXNet's
manual forbids using such executors in parallel, so nothing here is locked.
"""

import ctypes
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from ..._compiler import exported
from ..._dtypes import BFLOAT16
from ..._ir.graph import VARIABLE, Role
from ..._mxnet import binding, storage, unbound
from ..._mxnet.arrays import is_on_cpu
from ..._mxnet.patches import Hold
from ..._native import program
from ..._policy.levels import Policy
from .. import scope
from ..launch.input_specs import TrackedArray
from ..launch.launch import Model
from ..launch.repeat import Repeats
from .executor_floor import ExecutorFloor

Original = Callable[..., Any]
_GROUP, _MODEL, _BINDING = "_gluon_mp_group", "_gluon_mp_model", "_gluon_mp_binding"
TOO_SMALL = "is too small to gain"
#: A graph with static memory is quicker but keeps its buffers, so a group has only this many.
_MOST_STATIC = 4
_MOST_RESHAPES = 64
#: Maps the JSON of each result of `amp.convert_symbol` to the model that an executor runs for it,
#: with a hold on the patches.
converted: dict[str, tuple[Model, Hold]] = {}


class Argument(TrackedArray):
    """A private alias of a bound array, whose gradient and `grad_req` only we can change."""

    def __init__(self, bound: binding.Bound, role: Role) -> None:
        alias = bound.array.detach()
        if bound.request != "null":
            autograd.mark_variables(alias, bound.gradient.detach(), bound.request)
        super().__init__(alias, is_sparse=alias.stype != "default")
        self._role, self._request = role, bound.request

    def role(self) -> Role:
        return self._role

    def request(self, node_name: bytes) -> str | None:
        # Data with "add" is routed through a copy: some stock operators overwrite its gradient.
        return None if self._role is Role.INPUT and self._request == "add" else self._request


class _Pages:
    """Returns a dropped Module's pages to the system, once its last argument has been released.

    malloc seldom reuses a freed aligned block, so they would otherwise pile up.
    """

    def __del__(self) -> None:
        if not sys.is_finalizing():
            if core := program.core():
                core.gmp_release_memory()
            ctypes.CDLL(None).malloc_trim(0)


class Tracking:
    """Keeps an `Argument` in `tracked_arrays` while an executor or a group refers to this."""

    def __init__(self, bound: binding.Bound, role: Role, pages: _Pages) -> None:
        self.argument, self._bound, self._pages = Argument(bound, role), bound, pages

    def is_for(self, bound: binding.Bound) -> bool:
        """Whether `bound` has the same memory, gradient and request."""
        pairs = zip(bound[:2], self._bound[:2], strict=True)
        is_same = all(a is b or _memory(a) == _memory(b) for a, b in pairs)
        return is_same and bound.request == self._bound.request

    def __del__(self) -> None:
        self.argument.release()


class Group:
    def __init__(self) -> None:
        self._models: dict[bytes, Model] = {}
        self.is_quantized = functools.cache(lambda model: exported.is_quantized(model.symbol))
        self.floor_of = functools.cache(lambda model: ExecutorFloor(model.symbol))
        self._parameter_names: dict[Any, set[str]] = {}
        #: The latest parameter of each name.
        self._parameters: dict[str, Tracking] = {}
        #: Weak references to the executors' states that hold a recorded pass, oldest first.
        self.recorded: list[Any] = []

    @functools.cached_property
    def _pages(self) -> _Pages:
        return _Pages()

    def model_for(self, executor: Any) -> Model:
        if _MODEL not in vars(executor):
            symbol = binding.symbol_of(executor)
            found = converted.get(exported.text_of(symbol)) if converted else None
            setattr(executor, _MODEL, found[0] if found else self._model_of(symbol))
        return getattr(executor, _MODEL)

    def _model_of(self, symbol: mx.sym.Symbol) -> Model:
        document = json.loads(symbol.tojson(remove_amp_cast=False))
        # Buckets that differ only in their shapes have operators with different automatic names.
        nodes = [n if n["op"] == VARIABLE else {**n, "name": ""} for n in document["nodes"]]
        key = hashlib.sha256(
            json.dumps([nodes, document["heads"]], sort_keys=True).encode()
        ).digest()
        flags = {"static_alloc": len(self._models) < _MOST_STATIC}
        return self._models.setdefault(key, Model(symbol, flags=flags, may_have_trainer=False))

    def parameter_names(self, model: Model, bound: dict[str, binding.Bound]) -> set[str]:
        trained = frozenset(name for name, each in bound.items() if each.request != "null")
        if (model, trained) not in self._parameter_names:
            self._parameter_names[model, trained] = exported.parameters_of(model.symbol, trained)
        return self._parameter_names[model, trained]

    def arguments(self, model: Model, bound: dict[str, binding.Bound]) -> list[Tracking]:
        """An argument for each input. A parameter's is shared by the executors that share it."""
        parameters = self.parameter_names(model, bound)
        found = []
        for name, each in bound.items():
            if name not in parameters:
                found.append(Tracking(each, Role.INPUT, self._pages))
                continue
            if name not in self._parameters or not self._parameters[name].is_for(each):
                role = Role.FROZEN if each.request == "null" else Role.WEIGHT
                self._parameters[name] = Tracking(each, role, self._pages)
            found.append(self._parameters[name])
        return found


def _memory(array: nd.NDArray | None) -> Any:
    if array is None:
        return None
    fields = storage.fields_at(array.handle.value)
    return fields.chunk, fields.byte_offset, fields.dtype, array.shape


def group_of(executor: Any) -> Group:
    return vars(executor).get(_GROUP) or vars(executor).setdefault(_GROUP, Group())


class Binding:
    """An executor's model and arrays, and what they say about who must run it."""

    def __init__(self, executor: Any) -> None:
        self.group = group_of(executor)
        self.model = self.group.model_for(executor)
        names = self.model.symbol.list_inputs()
        self.arrays = binding.arrays_of(executor, names)
        self.trains = any(each.request != "null" for each in self.arrays.values())
        self.repeats = Repeats()
        #: Earlier reshapes of the executor that allocated nothing, by their arguments.
        self.reshapes: dict[str, tuple[unbound.Reshape, Binding]] = {}
        self.obstacle = ""
        if not names:
            self.obstacle = "has no input"
        elif len(self.arrays) < len(names):
            self.obstacle = "has two inputs of one name"
        elif self.group.is_quantized(self.model):
            self.obstacle = "has been quantized"
        elif binding.spans_devices(executor):
            self.obstacle = "is spread over devices with group2ctx"

    @functools.cached_property
    def is_small(self) -> bool:
        is_local = is_on_cpu(next(iter(self.arrays.values())).array)
        return is_local and self.group.floor_of(self.model).is_small(self.arrays)

    @functools.cached_property
    def arguments(self) -> dict[int, Argument]:
        """The model's inputs in order, by the `id` of their arrays."""
        self._tracking = self.group.arguments(self.model, self.arrays)
        return {id(each.argument.array): each.argument for each in self._tracking}


def binding_of(executor: Any) -> Binding:
    return vars(executor).get(_BINDING) or vars(executor).setdefault(_BINDING, Binding(executor))


def why_stock(executor: Any, policy: Policy) -> str:
    """Why stock must run an executor under `policy`, as the end of a sentence; else empty."""
    if binding.is_monitored(executor):
        return "has a monitor, which is to see stock's layers,"
    found = binding_of(executor)
    # float16 on a CPU is for debugging a GPU's recipe, so it must round at any size.
    is_for_speed = policy.dtype == BFLOAT16 and not (policy.low_ops or found.model.conversion)
    may_step_aside = is_for_speed and not (scope.thread.observer or found.obstacle)
    return TOO_SMALL if may_step_aside and found.is_small else found.obstacle


def _if_ours(executor: Any, **shared: Any) -> Any:
    """Gives an unbound executor the attributes `shared`. Returns it if we will run it."""
    policy = scope.casting_policy()
    if executor is None or policy is None:
        return None
    vars(executor).update(shared)
    return None if why_stock(executor, policy) else executor


def _unbound_reshape(executor: Any, shared: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """The reshaped executor if we will run it. Equal reshapes share one `Binding`."""
    earlier, key = binding_of(executor).reshapes, repr((args, kwargs, mx.util.is_np_shape()))
    if key in earlier:
        plan, found = earlier[key]
        return _if_ours(unbound.reshaped(executor, plan), **shared, **{_BINDING: found})
    if (new := unbound.plan_reshape(executor, *args, **kwargs)) is None:
        return None
    reshaped = _if_ours(unbound.reshaped(executor, new), **shared)
    if reshaped and new.is_in_place:
        if len(earlier) >= _MOST_RESHAPES:
            earlier.clear()
        earlier[key] = new, binding_of(reshaped)
    return reshaped


def reshape(original: Original, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `Executor.reshape`. A Module drops each reshaped executor, but keeps the first."""
    group = group_of(executor)
    shared = {_GROUP: group, _MODEL: group.model_for(executor)}
    policy = scope.casting_policy()
    may_be_ours = policy and not (autograd.is_recording() or why_stock(executor, policy))
    reshaped = _unbound_reshape(executor, shared, args, kwargs) if may_be_ours else None
    reshaped = reshaped or original(executor, *args, **kwargs)
    vars(reshaped).update(shared)
    return reshaped


def bind(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Around `Symbol.bind` and `simple_bind`. Of a bucket, we keep the arrays and free the rest."""
    executor = original(*args, **kwargs)
    source = inspect.signature(original).bind(*args, **kwargs).arguments.get("shared_exec")
    if source is None:
        return executor
    setattr(executor, _GROUP, group_of(source))
    if not scope.casting_policy():
        return executor
    shared = {_GROUP: group_of(source), _MODEL: group_of(source).model_for(executor)}
    return _if_ours(unbound.stripped(executor, source), **shared) or executor
