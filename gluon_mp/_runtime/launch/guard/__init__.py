"""The guard: keeps a layer in float32 if rounding to 16 bits would destroy its information.

On a layer's first call with real data (`input_checks.py`), the guard analyses the model's values in
an extra forward pass (`extra_pass.py`). It stores the result with the layer's weight
(`weight_status.py`), not with the graph, because eager code is cut into different graphs from call
to call. Later launches look the result up, and now and then check that the inputs have not drifted.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
from mxnet import nd

from ...._compiler.backends import Target
from ...._ir.graph import VARIABLE, Role
from ...._mxnet.gluon.sync_norms import nodes_span_devices
from ...._mxnet.threads import end_openmp_team
from ...._ops import PRODUCTS, definition
from ...._warnings import few, warn_once
from ... import scope
from ..input_specs import InputSpec, parameter_of
from . import input_checks, weight_status
from .extra_pass import Launch, find_fragile_weights
from .weight_status import FLOAT32, SAFE, SAFE_IN_INFERENCE, WeightStatus

#: A model that has been called this often on constant inputs is probably being benchmarked. From
#: then on only one call in this many is checked for real data, because the check copies the inputs.
_WARM_UPS = 64
#: The most sets of weights for which one graph's guarded layers are cached.
_CACHE_SIZE = 64
#: After an analysis, the inputs are checked for drift in this many launches, and then in every
#: `_CHECK_INTERVAL`-th launch.
_FIRST_CHECKS, _CHECK_INTERVAL = 16, 32
Arrays = Sequence[nd.NDArray]


class _Decision:
    """What the guard has decided for one graph, with one set of weights, in one mode."""

    #: The input positions of the weights to keep in float32. None until all have been analysed.
    kept: list[int] | None = None
    #: The input positions of the data, the weights' statuses, and the history of the inputs.
    watched: tuple[list[int], list[WeightStatus], dict[int, Any]] | None = None
    _launches = 0

    def holds(self, model: Any, can_wait: Callable[..., bool], arrays: Arrays) -> bool:
        """Now and then checks the inputs for drift. If they have drifted, reopens the weights."""
        self._launches += 1
        is_due = self._launches <= _FIRST_CHECKS or not self._launches % _CHECK_INTERVAL
        if not (is_due and self.watched) or scope.thread.observer:
            return True
        positions, weights, history = self.watched
        data = [arrays[i] for i in positions]
        if not (can_wait(data, model) and input_checks.have_drifted(data, history)):
            return True
        for status in weights:
            status.reopen()
        return False


class Verdict(NamedTuple):
    #: The launch's specs, with the role `GUARDED` for each weight whose layer must stay float32.
    specs: tuple[InputSpec, ...]
    #: The model's outputs if the guard has had to compute them, and otherwise empty.
    outputs: list[nd.NDArray]
    #: Given a later call's inputs, says whether `specs` still hold. None if it is too early to say.
    passes: Callable[[Arrays], bool] | None


def with_guard(
    guard: "Guard",
    model: Any,
    arrays: Arrays,
    specs: tuple[InputSpec, ...],
    target: Target,
    compile_model: Callable[..., Any],
) -> Verdict:
    """`compile_model` takes the four arguments before it, and returns the compiled graph."""
    policy = target.setting.policy
    rounds = target.setting.enabled and not target.setting.is_slower
    if not (policy and policy.guard and rounds and target.widen_outputs):
        return Verdict(specs, [], _always)
    can_wait = functools.partial(input_checks.can_wait_for, guard.has_sync_norm, target.training)
    decision = guard.decision(arrays, policy.dtype, target.training)
    outputs: list[nd.NDArray] = []
    if (kept := decision.kept) is None or not decision.holds(model, can_wait, arrays):
        launch = Launch(model, arrays, specs, target, policy.dtype, compile_model, outputs)
        kept, decision = guard.update(launch)
        end_openmp_team()  # copying the inputs to NumPy may have started OpenMP threads
    passes = None if decision.kept is None else functools.partial(decision.holds, model, can_wait)
    return Verdict(_with_guarded_roles(specs, kept) if kept else specs, outputs, passes)


def _always(arrays: Arrays) -> bool:
    return True


class Guard:
    """The guard's state for one symbol. Eager models of the same structure share a symbol."""

    def __init__(self, symbol: mx.sym.Symbol, nodes: list[dict[str, Any]]) -> None:
        """`nodes` are those of the symbol's JSON."""
        self.names: list[str] = symbol.list_inputs()
        weights = _weights_in(nodes)
        #: For the input position of each weight, the status to use if the weight has none of its
        #: own, because eager code computes it anew at each call.
        self.defaults = {i: WeightStatus() for i, name in enumerate(self.names) if name in weights}
        self.has_sync_norm = nodes_span_devices(nodes)
        self._cache = functools.lru_cache(_CACHE_SIZE)(lambda *key: _Decision())
        self.calls_without_result = 0

    def decision(self, arrays: Arrays, dtype: str, training: bool) -> _Decision:
        """Returns the decision for these weights. Any change of a status makes it a new one."""
        weights = map(id, map(arrays.__getitem__, self.defaults))
        statuses = map(weight_status.by_array.get, weights)
        return self._cache(weight_status.revision, dtype, training, *statuses)

    def update(self, launch: Launch) -> tuple[list[int], _Decision]:
        """Analyses the model if needed. Returns the inputs to keep in float32, and the decision."""
        model, arrays, specs, target, dtype, *_ = launch
        statuses = {i: weight_status.status_of(arrays[i]) or x for i, x in self.defaults.items()}
        weights = [status for i, status in statuses.items() if specs[i].role is not Role.INPUT]
        places = [i for i, spec in enumerate(specs) if spec.role is Role.INPUT]
        data = [arrays[i] for i in places]
        passed = SAFE if target.training else SAFE_IN_INFERENCE

        def kept() -> list[int]:
            return [i for i, status in statuses.items() if status.reaches(dtype, FLOAT32)]

        def rounded() -> list[WeightStatus]:
            return [status for status in weights if not status.reaches(dtype, FLOAT32)]

        def is_settled() -> bool:
            # A converted model must compute as its exported file will, so it is never analysed.
            return bool(model.conversion) or all(x.reaches(dtype, passed) for x in weights)

        def have_inputs_drifted() -> bool:
            # One weight per graph holds the inputs' history: the first that is not kept in float32.
            return any(input_checks.have_drifted(data, x.extremes) for x in rounded()[:1])

        # `amp.verify` and `amp.explain` compare several passes, which must have the same precision.
        may_change = not (model.conversion or scope.thread.observer)
        can_read = input_checks.can_wait_for(self.has_sync_norm, target.training, data, model)
        can_read = can_read and may_change
        if can_read and is_settled() and have_inputs_drifted():
            for status in weights:
                status.reopen()
        if not is_settled():
            launch = launch._replace(specs=_with_guarded_roles(specs, kept()))
            fragile = self._try_analysis(launch, data) if can_read else {}
            if fragile is None or not may_change:
                return kept(), _Decision()
            for name in fragile:
                statuses[self.names.index(name)].raise_to(dtype, FLOAT32)
            for status in weights:
                status.raise_to(dtype, passed)
            if can_read:
                have_inputs_drifted()  # records these inputs, for later calls to be compared with
            if fragile:
                self._warn(fragile, launch)
        # Get the decision before reading the statuses. If another thread changes a status in
        # between, the decision that is filled here is already outdated, and is never used.
        decision, positions = self.decision(arrays, dtype, target.training), kept()
        if is_settled():
            for status in rounded()[:1] if not model.conversion else ():
                decision.watched = places, weights, status.extremes
            decision.kept = positions
        return positions, decision

    def _try_analysis(self, launch: Launch, data: list[nd.NDArray]) -> dict[str, float] | None:
        """Returns None if the inputs are constant or invalid, so that a later call is analysed."""
        self.calls_without_result = calls = self.calls_without_result + 1
        if (calls > _WARM_UPS and calls % _WARM_UPS) or not input_checks.is_real(data):
            return None
        # MXNet raises an earlier operator's error only once, so it must surface before the `try`.
        for x in launch.arrays:
            x.wait_to_read()
        try:
            fragile = find_fragile_weights(launch)
        except mx.MXNetError:
            launch.outputs.clear()
            return None  # the model's own launch will raise the same error to the user
        self.calls_without_result = 0
        return fragile

    def _warn(self, fragile: dict[str, float], launch: Launch) -> None:
        def layer_name(name: str) -> str:
            weight = launch.arrays[self.names.index(name)]
            name = getattr(parameter_of(weight), "name", name)
            is_named = not name.isdigit()  # an eager trace names its inputs by number
            return name.removesuffix("_weight") if is_named else f"a layer of {weight.size} weights"

        warn_once(
            f"keeping {few([*map(layer_name, fragile)])} in float32, because {launch.dtype} "
            f"would lose up to {max(fragile.values()):.0%} of the information there.",
            "nothing is needed, and --no-guard would round them too",
        )


def _with_guarded_roles(specs: Sequence[InputSpec], positions: list[int]) -> tuple[InputSpec, ...]:
    changed = list(specs)
    for position in positions:
        changed[position] = _guarded(changed[position])
    return tuple(changed)


@functools.cache
def _guarded(spec: InputSpec) -> InputSpec:
    is_weight = spec.role not in (Role.INPUT, Role.KEPT)
    return dataclasses.replace(spec, role=Role.GUARDED) if is_weight else spec


def _weights_in(nodes: list[dict[str, Any]]) -> set[str]:
    """Returns the names of the inputs that may be the weight of a convolution or a matmul.

    This is `weight_of` for a symbol's JSON nodes, which are much quicker to get than a typed graph.
    """
    found = set()
    for product in (node for node in nodes if node["op"] in PRODUCTS):
        positions = definition(product["op"]).weight_inputs
        for index, *_ in (x for i, x in enumerate(product["inputs"]) if i in positions):
            node = nodes[index]
            while node["inputs"] and node["op"] not in PRODUCTS:
                node = nodes[node["inputs"][0][0]]
            if node["op"] == VARIABLE:
                found.add(node["name"])
    return found
