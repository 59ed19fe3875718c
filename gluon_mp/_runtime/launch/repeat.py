"""Repeats a launch with new data, and does no work in Python for each parameter.

A `Repeat` holds all that `launch` worked out for a call. Everything that this depends on is either
part of its key, or has a version number, or is compared for all inputs at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from mxnet import nd

from ..._ir.graph import Role
from ..._mxnet import cached_ops
from ..._mxnet.arrays import mode
from ..._mxnet.storage import AutogradNodes
from .. import block_flags, scope
from . import gradient_routing, input_specs, loss_heads, single_use
from .guard import weight_status
from .input_specs import InputSpec, spec_of, tracked, tracked_arrays

#: The most `Repeat`s of one caller. Most need two: for training and inference.
_MOST = 8
Results = list[nd.NDArray] | None


def versions() -> tuple[Any, ...]:
    """Changes whenever any parameter's spec, or the guard's decision about it, may have."""
    return block_flags.version, input_specs.version, weight_status.revision


class Repeat:
    """One launch of `compiled`, a `launch.Compiled`, whose inputs at `places` can be replaced.

    `guard_passes(arrays)` says whether the guard's decision still holds for a call's inputs.
    `is_general` says whether the launch would be the same for data of other shapes.
    """

    def __init__(
        self,
        compiled: Any,
        arrays: Sequence[nd.NDArray],
        places: Sequence[int],
        guard_passes: Callable[[Sequence[nd.NDArray]], bool],
        is_general: bool,
        recording: bool,
    ) -> None:
        self.compiled, self._places, self._guard_passes = compiled, places, guard_passes
        self._arrays: list[Any] = [None if i in places else x for i, x in enumerate(arrays)]
        self._context = arrays[0].context
        self._shapes = None if is_general else [arrays[i].shape for i in places]
        sources = [None if i is None else self._arrays[i] for i in compiled.positions]
        self._handles = cached_ops.handles_of(sources)
        #: The graph's inputs that change from call to call, with their positions among `arrays`.
        self._slots = [(at, i) for at, i in enumerate(compiled.positions) if sources[at] is None]
        fixed = [tracked_arrays[id(x)] for x in self._arrays if x is not None] if recording else []
        self._constants = AutogradNodes([entry.array for entry in fixed if not entry.leaf])
        self._halves = gradient_routing.tappable(entry.leaf for entry in fixed)

    def run(
        self, data: Sequence[nd.NDArray], specs: Sequence[InputSpec], recording: bool
    ) -> Results:
        """Returns the results, or None if this call has to go through `launch`."""
        if self._shapes is not None and self._shapes != [x.shape for x in data]:
            return None
        # A recorded in-place write gives a constant a history, and with it a gradient.
        if recording and self._constants.has_computed():
            return None
        compiled, arrays = self.compiled, self._arrays.copy()
        for i, x in zip(self._places, data, strict=True):
            arrays[i] = x
        if not self._guard_passes(arrays):
            return None
        if self._shapes is None:
            compiled.check_shapes(arrays)
        if self._halves and not gradient_routing.claim_first_use(self._halves):
            return None
        for i, spec in zip(self._places, specs, strict=True) if recording else ():
            if spec.wants_gradient:
                arrays[i] = gradient_routing.to_graph(arrays[i], None)
        handles, alive = type(self._handles).from_buffer_copy(self._handles), []
        for at, i in self._slots:
            alive.append(loss_heads.scale_on(self._context) if i is None else arrays[i])
            handles[at] = alive[-1].handle
        results = cached_ops.run_on_handles(compiled.cached_op, handles)
        if recording and loss_heads.auto_scaling:
            single_use.note(compiled.planned, results)
        return results


class Repeats:
    """The launches that one caller can repeat. Only the inputs at `places` differ between them.

    The caller must make sure that the others are the same arrays at each call.
    """

    def __init__(self, places: Sequence[int] = ()) -> None:
        self._places, self._versions = places, versions()
        self._by_key: dict[Any, Repeat] = {}

    def run(self, model: Any, data: Sequence[nd.NDArray] = ()) -> Results:
        """Runs `model` on new `data`, or returns None if no earlier launch was like this one."""
        if not self._by_key or self._versions != versions() or any(map(tracked, data)):
            return None
        key, specs = self._key(data)
        if repeat := self._by_key.get(key):
            model.latest = repeat.compiled
            return repeat.run(data, specs, key[0])
        return None

    def remember(
        self,
        compiled: Any,
        arrays: Sequence[nd.NDArray],
        specs: Sequence[InputSpec],
        guard_passes: Callable[[Sequence[nd.NDArray]], bool],
        is_general: bool,
        as_of: tuple[Any, ...],
    ) -> None:
        """Stores a launch if it can be repeated. `as_of` is what `versions` gave before it."""
        if as_of != versions() or compiled.prepare_weights or scope.thread.observer:
            return
        for i, (x, spec) in enumerate(zip(arrays, specs, strict=True)):
            entry = tracked(x)
            is_direct = entry and (entry.leaf or not spec.wants_gradient)
            if entry if i in self._places else not is_direct:
                return
        if as_of != self._versions or len(self._by_key) >= _MOST:
            self._by_key = {}
        key, _ = self._key([arrays[i] for i in self._places])
        self._by_key[key] = Repeat(compiled, arrays, self._places, guard_passes, is_general, key[0])
        self._versions = as_of

    @staticmethod
    def _key(data: Sequence[nd.NDArray]) -> tuple[tuple[Any, ...], list[InputSpec]]:
        thread, (recording, training) = scope.thread, mode()
        specs = [spec_of(x, recording, Role.INPUT) for x in data]
        scopes = scope.active_policy(), thread.observer, *thread.autocasts[-1:]
        return (recording, training, *scopes, *specs), specs
