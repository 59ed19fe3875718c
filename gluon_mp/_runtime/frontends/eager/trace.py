"""Defers eager operators in a trace until a value is read, and then launches them as one graph.

Eager code thus gets the same passes as a hybridized Block. The graph's outputs are the results that
the program still refers to, in float32, so neither it nor autograd sees a 16-bit activation.

A trace computes on the values that its inputs had when each operator was called. It does not need
to know who may write to them: a `Watch` in MXNet's engine copies an input just before any write.
"""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from mxnet import Context, nd
from mxnet.gluon import Block

from ...._dtypes import FLOAT32
from ...._ir.graph import Role
from ...._mxnet import patches, storage
from ...._mxnet.arrays import Call, dtype_of, in_mode, invoke, mode
from ...._mxnet.cached_ops import handles_of
from ...._native import watch
from ... import scope
from ...launch.guard import weight_status
from ...launch.input_specs import tracked
from ...launch.launch import Model, launch
from ...lazy import LazyValue, materialize, pending
from .changing import with_stable_attributes
from .templates import Shape, Template, joined, template_of

_MOST_MODELS, _MOST_SLOWER = 1024, 256
#: Native layers that compute this many values gain about the time that a launch takes.
_VALUES_FOR_A_LAUNCH = 1 << 18
#: Eager `a + b` calls `broadcast_add`, where a symbol has `elemwise_add`. For operands of one
#: shape we use the second, so that the same fusions apply.
_UNBROADCAST = {f"broadcast_{name}": f"elemwise_{name}" for name in ("add", "sub", "mul")}


class Step:
    __slots__ = ("inputs", "needed_by", "results", "template")

    def __init__(self, template: Template, inputs: list[Any]) -> None:
        #: Each input is an earlier step's LazyValue, or an array.
        self.template, self.inputs = template, inputs
        self.results: list[LazyValue] = []
        #: A bit mask, with one bit for each of the trace's outputs that depends on this step.
        self.needed_by = 0


#: The traces, of all threads, that have not been flushed or whose flush has raised.
_open: set["Trace"] = set()


class Trace:
    """The deferred steps of one thread, on one device and in one mode. Any thread may flush it."""

    def __init__(self, context: Context, mode: tuple[bool, bool]) -> None:
        self.context, self.mode, self._scopes = context, mode, scope.current()
        self.steps: list[Step] = []
        #: The arrays that it reads, by `id`.
        self.arrays: dict[int, nd.NDArray] = {}
        #: The weights that belong to no Parameter, each with the Block that uses it.
        self.weights: dict[int, Block | None] = {}
        self._watch = watch.Watch(copies=True) if watch.is_available() else None
        #: By `id`, eager copies of the inputs whose writes the watch cannot see (DLPack).
        self._copies: dict[int, nd.NDArray] = {}
        #: After a flush that raised, it keeps the patches installed so that a later read retries.
        self._patches: Any = None
        self._is_closed = self._is_flushing = False
        self._lock = threading.RLock()
        for trace in [trace for trace in list(_open) if trace._patches]:
            trace.discard_if_unheld()
        _open.add(self)

    def add(
        self, template: Template, inputs: list[Any], shapes: list[Shape]
    ) -> list[nd.NDArray] | None:
        """Appends a step and returns its proxies; None once flushed, or if an input changed."""
        with self._lock:
            unread = template.statistics if self.mode[1] else ()
            arrays = [
                x for i, x in enumerate(inputs) if type(x) is not LazyValue and i not in unread
            ]
            if self._is_closed or not self._protect(arrays):
                return None
            step = Step(template, inputs)
            step.results = [
                LazyValue(self, step, slot, shape, template.is_numpy)
                for slot, shape in enumerate(shapes)
            ]
            self.steps.append(step)
            for x in inputs:
                if type(x) is not LazyValue:
                    self.arrays[id(x)] = x
            return [lazy.proxy for lazy in step.results]

    def _protect(self, arrays: list[nd.NDArray]) -> bool:
        """Guards inputs against writes. False if one may have changed since an earlier step."""
        watched = []
        for x in arrays:
            entry = tracked(x)
            is_unseen = entry.is_shared_outside if entry else storage.is_shared_outside(x)
            if self._watch and not is_unseen:
                watched.append(x)
            elif id(x) in self._copies and id(x) in self.arrays:
                return False
            else:
                self._copies[id(x)] = invoke("_copy", [x.detach()])
        return not (watched and self._watch) or self._watch.add(handles_of(watched))

    def view(self, x: Any, shape: Sequence[Any], options: dict[str, Any]) -> list[Any] | None:
        """Defers `x.reshape(*shape, **options)`, as a view of `x`. None if it cannot."""
        shape = shape[0] if len(shape) == 1 and isinstance(shape[0], list | tuple) else shape
        codes = tuple(map(int, shape or options.get("shape") or ()))
        if not codes or options.keys() - {"shape", "reverse"}:
            return None
        attrs = {"shape": str(codes), "reverse": str(bool(options.get("reverse")))}
        lazy = pending.get(id(x))
        results = defer_call(Call("Reshape", [x], attrs, None, False, True))
        view = pending.get(id(results[0])) if results else None
        if not (lazy and view and view.trace is self):
            return None
        view.base = lazy.base or lazy
        return results

    def flush(self) -> None:
        with self._lock:
            self._is_closed = True
            if scope.thread.trace is self:
                scope.thread.trace = None
            if self._is_flushing or self not in _open:
                return
            try:
                self._is_flushing = True
                # The reader may be in other scopes than the operators were, or in another thread.
                is_here = self._scopes == scope.current()
                with (
                    in_mode(*self.mode),
                    nullcontext() if is_here else scope.restored(self._scopes),
                ):
                    self._launch_unchanged()
            except BaseException:
                self._patches = self._patches or patches.installed.hold_all()
                raise
            finally:
                self._is_flushing = False
            for step in self.steps:
                for lazy in step.results:
                    lazy.resolve()
            _open.discard(self)
            for step in self.steps:  # break the cycles, so that memory is freed at once
                step.inputs, step.results = [], []
            if self._watch:
                self._watch.close()
            self.steps, self.arrays, self._copies, self._patches = [], {}, {}, None

    def discard_if_unheld(self) -> None:
        if not any(lazy.is_held() for step in self.steps for lazy in step.results):
            self.flush()  # this only releases it: no result is needed

    def _launch_unchanged(self) -> None:
        """Launches it on its inputs' original values, and retries if a thread writes meanwhile."""
        if self._watch is None:
            return self._launch(self._copies)
        written, count = -1, self._watch.count_written()
        try:
            self._watch.ignore_this_thread(True)  # the launch itself writes running statistics
            while written != count:
                written, earlier = count, dict(self._copies)
                for key, x in self.arrays.items() if written else ():
                    if (values := self._watch.earlier(x)) is not None:
                        earlier[key] = values
                self._launch(earlier)
                count = self._watch.count_written()
        finally:
            self._watch.ignore_this_thread(False)

    def _launch(self, earlier: dict[int, nd.NDArray]) -> None:
        steps = self.steps
        for step in steps:
            step.needed_by = 0
        held = [lazy for step in steps for lazy in step.results if lazy.is_held()]
        wanted = {lazy.base or lazy for lazy in held}
        # Autograd records a launch as one node, so a backward pass from any output would write the
        # gradient of every input. To write only those that stock would, the trace is split: steps
        # share a launch only if exactly the same outputs depend on them.
        recording = self.mode[0]
        for bit, step in enumerate(step for step in steps if not wanted.isdisjoint(step.results)):
            step.needed_by = 1 << bit if recording else 1
        parts: dict[int, list[Step]] = defaultdict(list)
        for step in reversed(steps):
            if step.needed_by:
                parts[step.needed_by].append(step)
                for lazy in step.inputs:
                    if type(lazy) is LazyValue:
                        lazy.step.needed_by |= step.needed_by
        for bits, part in parts.items():
            lazies = (lazy for step in part for lazy in step.inputs if type(lazy) is LazyValue)
            wanted.update(lazy for lazy in lazies if lazy.step.needed_by != bits)
        # A part runs after those that it reads, and otherwise in the program's order. The order
        # matters, since stock records an operator on constants only if an earlier one read them.
        position = {step: i for i, step in enumerate(steps)}
        learned = self._learned() if len(parts) > 1 else set()
        slower: list[Step] = []
        for bits in sorted(parts, key=lambda bits: (-bits.bit_count(), position[parts[bits][-1]])):
            if self._launch_part(parts[bits][::-1], wanted, learned, earlier):
                slower += parts[bits]
        if slower:
            others = {step for part in parts.values() for step in part}.difference(slower)
            values = sum(math.prod(lazy.shape) for step in others for lazy in step.results)
            if values < _VALUES_FOR_A_LAUNCH * len(parts):
                self._note_slower(slower)
        for lazy in held:
            if lazy.base:
                lazy.array = lazy.base.array.reshape(lazy.shape)

    def _learned(self) -> set[Step]:
        """The steps whose results are hidden activations: they come from a trained layer."""

        def is_trained(x: Any) -> bool:
            entry = tracked(x)
            return entry.role() is Role.WEIGHT if entry else id(x) in self.weights

        found: set[Step] = set()
        for step in self.steps:
            follows = any(type(x) is LazyValue and x.step in found for x in step.inputs)
            if follows or (step.template.has_product and any(map(is_trained, step.inputs))):
                found.add(step)
        return found

    def _launch_part(
        self,
        steps: list[Step],
        wanted: set[LazyValue],
        learned: set[Step],
        earlier: dict[int, nd.NDArray],
    ) -> bool:
        """Returns True if the part ran on stock's kernels, because ours would be slower."""
        places = {step: number for number, step in enumerate(steps)}
        arrays: list[nd.NDArray] = []
        numbers: dict[int, int] = {}
        hidden: set[int] = set()

        def source(x: Any) -> Any:
            if type(x) is LazyValue:
                if x.step in places:
                    return places[x.step], x.slot
                if x.step in learned:
                    hidden.add(numbers.get(id(x.array), len(arrays)))
                x = x.array
            if id(x) not in numbers:
                numbers[id(x)] = len(arrays)
                arrays.append(x)
            return numbers[id(x)]

        program = tuple((step.template, tuple(map(source, step.inputs))) for step in steps)
        lazies = [lazy for step in steps for lazy in step.results if lazy in wanted]
        outputs = tuple(map(source, lazies))
        weights = frozenset(numbers[key] for key in self.weights if key in numbers)
        model, order = model_of(program, outputs, weights, frozenset(hidden))
        with weight_status.computed_by(self.weights) if weights else nullcontext():
            results = launch(model, [arrays[i] for i in order], earlier=earlier)
        for lazy, array in zip(lazies, results, strict=True):
            lazy.array = array
        return bool(model.latest and model.latest.is_slower)

    def _note_slower(self, steps: list[Step]) -> None:
        """These products ran on stock's kernels, so next time they need not start a trace."""
        for step in steps:
            is_one_product = step.template.has_product and len(step.template.names) <= 3
            if is_one_product and (weight := tracked(step.inputs[1 % len(step.inputs)])):
                if len(weight.slower_at) >= _MOST_SLOWER:
                    weight.slower_at.clear()
                weight.slower_at.add((self.mode, step.inputs[0].shape))


def was_slower(inputs: Sequence[nd.NDArray]) -> bool:
    """Whether a trace with this product, at this size, has been left to stock's kernels."""
    weight = tracked(inputs[1]) if len(inputs) > 1 else None
    known = weight.slower_at if weight else None
    return (mode(), inputs[0].shape) in known if known else False


@functools.lru_cache(_MOST_MODELS)
def model_of(
    program: Any, outputs: Any, weights: frozenset[int], hidden: frozenset[int]
) -> tuple[Model, list[int]]:
    """The model of a trace's structure, and the numbers of its inputs in the model's order."""
    symbol = joined(program, outputs, hidden)
    order = [int(name) for name in symbol.list_inputs()]
    positions = {i for i, number in enumerate(order) if number in weights}
    # Only a Parameter's array can remember that its layer is faster in stock, and skip the trace.
    return Model(symbol, program[0][0].is_numpy, weights=positions, is_eager=not weights), order


def flush_readers(handles: Collection[int]) -> None:
    """Flushes the traces, of any thread, that read one of these arrays."""
    for trace in list(_open):
        if any(x.handle.value in handles for x in list(trace.arrays.values())):
            with suppress(Exception):  # the error is raised again when a result is read
                trace.flush()


def flush_all() -> None:
    for trace in list(_open):
        with suppress(Exception):
            trace.flush()


def defer_call(call: Call, weights: Sequence[nd.NDArray] = ()) -> list[nd.NDArray] | None:
    """`defer` for one operator. `weights` are those of its weights that belong to no Parameter."""
    if call.op in _UNBROADCAST and call.inputs[0].shape == call.inputs[1].shape:
        call = call._replace(op=_UNBROADCAST[call.op])
    stable = with_stable_attributes(call)
    template = template_of(stable) if stable else None
    return (
        defer(template, stable.inputs, weights)
        if stable and template and template.can_defer
        else None
    )


def repeats(operands: Sequence[nd.NDArray]) -> bool:
    """True if the open trace already uses one of these parameters.

    We take that as a new loop iteration and flush, so that all iterations share one compiled graph.
    """
    trace = scope.thread.trace
    return trace is not None and any(id(x) in trace.arrays and tracked(x) for x in operands)


def defer(
    template: Template, arrays: Sequence[nd.NDArray], weights: Sequence[nd.NDArray] = ()
) -> list[nd.NDArray] | None:
    """Adds a step to this thread's trace. None if the operator has to run at once."""
    thread, now = scope.thread, mode()
    trace = thread.trace
    if trace and (trace.mode != now or (template.has_product and repeats(arrays))):
        trace.flush()
        trace = None
    inputs, described = [], []
    for x in arrays:
        lazy = pending.get(id(x))
        if lazy and lazy.trace is trace:
            inputs.append(lazy)
            described.append((lazy.shape, FLOAT32, lazy.trace.context))
            continue
        inputs.append(materialize(x))
        entry = tracked(x)
        if entry.is_sparse if entry else isinstance(x, nd.sparse.BaseSparseNDArray):
            return None
        described.append(
            (entry.shape, entry.dtype, entry.context)
            if entry
            else (x.shape, dtype_of(x), x.context)
        )
    shapes, dtypes, contexts = zip(*described, strict=True)
    results = template.result_shapes(shapes, dtypes)
    if results is None or contexts.count(contexts[0]) < len(contexts):
        return None
    if trace is None:
        trace = thread.trace = Trace(contexts[0], now)
    is_there = trace.context is contexts[0] or trace.context == contexts[0]
    if proxies := is_there and trace.add(template, inputs, results):
        for x in weights:
            trace.weights[id(x)] = thread.blocks[-1] if thread.blocks else None
        return proxies
    trace.flush()
    return defer(template, arrays, weights)
