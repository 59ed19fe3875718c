"""Lets eager operators wait in a trace until a value is read, and launches them as one graph.

So eager code gets a hybridized Block's passes. Only what the program still holds is written out,
in float32, and no 16-bit activation ever reaches it or autograd.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mxnet import Context, autograd, nd

from .._dtypes import FLOAT32
from .._mxnet.arrays import Call, dtype_of, in_mode, storage_of
from .compiled import Model, launch
from .known import known
from .proxies import PROXIES, Cell
from .state import runtime
from .templates import Shape, Template, joined, template_of

_MOST_MODELS = 1024
#: On operands of one shape these are the operators that a symbol would have, and fuse alike.
_UNBROADCAST = {f"broadcast_{name}": f"elemwise_{name}" for name in ("add", "sub", "mul")}


class Step:
    __slots__ = ("inputs", "needed_by", "results", "template")

    def __init__(self, template: Template, inputs: list[Any]) -> None:
        #: Each input is an earlier step's Cell, or an array.
        self.template, self.inputs = template, inputs
        self.results: list[Cell] = []
        #: A bit for each held result that depends on this step.
        self.needed_by = 0


class Trace:
    """Steps of one thread, on one device and in one mode."""

    def __init__(self, context: Context, mode: tuple[bool, bool]) -> None:
        self.context, self.mode = context, mode
        self.steps: list[Step] = []
        #: The arrays that it reads, by `id`, and those of them that count as weights.
        self.arrays: dict[int, nd.NDArray] = {}
        self.weights: set[int] = set()
        self._error: BaseException | None = None
        self._lock = threading.RLock()

    def reads(self, handle: Any) -> bool:
        """Whether it reads the memory of this array, or of a view of it."""
        storage = storage_of(handle)
        return any(storage_of(x.handle) == storage for x in self.arrays.values())

    def add(self, template: Template, inputs: list[Any], shapes: list[Shape]) -> list[nd.NDArray]:
        step = Step(template, inputs)
        step.results = [Cell(self, step, slot, shape) for slot, shape in enumerate(shapes)]
        self.steps.append(step)
        for x in inputs:
            if type(x) is not Cell:
                self.arrays[id(x)] = x
        return [cell.make_proxy(template.is_numpy) for cell in step.results]

    def view(self, x: Any, shape: Sequence[Any], options: dict[str, Any]) -> list[Any] | None:
        """`x.reshape(*shape, **options)`, which shares its memory with `x`."""
        shape = shape[0] if len(shape) == 1 and isinstance(shape[0], list | tuple) else shape
        codes = tuple(map(int, shape or options.get("shape") or ()))
        if not codes or options.keys() - {"shape", "reverse"}:
            return None
        attrs = {"shape": str(codes), "reverse": str(bool(options.get("reverse")))}
        template = template_of(Call("Reshape", [x], attrs, None, False, True))
        results = defer(template, [x]) if template and template.can_wait else None
        if results and x.cell.array is not None:
            return None
        if results:
            results[0].cell.base = x.cell.base or x.cell
        return results

    def launch(self) -> None:
        with self._lock:
            if runtime.thread.trace is self:
                runtime.thread.trace = None
            if self._error:
                raise self._error
            steps, self.steps = self.steps, []
            try:
                with in_mode(*self.mode):  # a value may be read under `pause`
                    self._launch(steps)
            except BaseException as error:
                self._error = error
                raise
            finally:
                self.arrays.clear()
                for step in steps:  # these would be cycles, which only a collection frees
                    step.inputs, step.results = [], []

    def _launch(self, steps: list[Step]) -> None:
        held = [cell for step in steps for cell in step.results if cell.proxy() is not None]
        wanted = {cell.base or cell for cell in held}
        # To autograd a launch is one node, whose every output reaches every input. So that a
        # backward pass from one result leaves the others' gradients alone, steps go together only
        # if the same results need them.
        recording = self.mode[0]
        for bit, step in enumerate(step for step in steps if not wanted.isdisjoint(step.results)):
            step.needed_by = 1 << bit if recording else 1
        parts: dict[int, list[Step]] = defaultdict(list)
        for step in reversed(steps):
            if step.needed_by:
                parts[step.needed_by].append(step)
                for cell in step.inputs:
                    if type(cell) is Cell:
                        cell.step.needed_by |= step.needed_by
        for bits, part in parts.items():
            cells = (cell for step in part for cell in step.inputs if type(cell) is Cell)
            wanted.update(cell for cell in cells if cell.step.needed_by != bits)
        for bits in sorted(parts, key=int.bit_count, reverse=True):
            self._launch_part(parts[bits][::-1], wanted)
        for cell in held:
            if cell.base:
                cell.array = cell.base.array.reshape(cell.shape)

    def _launch_part(self, steps: list[Step], wanted: set[Cell]) -> None:
        places = {step: number for number, step in enumerate(steps)}
        arrays: list[nd.NDArray] = []
        numbers: dict[int, int] = {}

        def source(x: Any) -> Any:
            if type(x) is Cell:
                if x.step in places:
                    return places[x.step], x.slot
                x = x.array
            if id(x) not in numbers:
                numbers[id(x)] = len(arrays)
                arrays.append(x)
            return numbers[id(x)]

        program = tuple((step.template, tuple(map(source, step.inputs))) for step in steps)
        cells = [cell for step in steps for cell in step.results if cell in wanted]
        outputs = tuple(map(source, cells))
        weights = frozenset(numbers[key] for key in self.weights if key in numbers)
        key = program, outputs, weights
        if key not in runtime.eager_models:
            if len(runtime.eager_models) >= _MOST_MODELS:
                del runtime.eager_models[next(iter(runtime.eager_models))]
            symbol = joined(program, outputs)
            order = [int(name) for name in symbol.list_inputs()]
            positions = {i for i, number in enumerate(order) if number in weights}
            model = Model(symbol, steps[0].template.is_numpy, weights=positions)
            runtime.eager_models[key] = model, order
        model, order = runtime.eager_models[key]
        for cell, array in zip(cells, launch(model, [arrays[i] for i in order]), strict=True):
            cell.array = array


def is_waiting(x: Any) -> bool:
    return type(x) in PROXIES and x.cell.array is None


def real(x: Any) -> Any:
    """The array behind a proxy; anything else as it is."""
    return x.cell.value() if type(x) in PROXIES else x


def without_broadcast(call: Call) -> Call:
    if call.op in _UNBROADCAST and call.inputs[0].shape == call.inputs[1].shape:
        return call._replace(op=_UNBROADCAST[call.op])
    return call


def repeats(operands: Sequence[nd.NDArray]) -> bool:
    """A weight that comes again starts a loop's next turn, and each turn then compiles alike."""
    trace = runtime.thread.trace
    return trace is not None and any(id(x) in trace.arrays and known(x) for x in operands)


def defer(
    template: Template, arrays: Sequence[nd.NDArray], weights: Sequence[nd.NDArray] = ()
) -> list[nd.NDArray] | None:
    """Adds a step to this thread's trace. None if these arrays have to go to MXNet at once."""
    thread, mode = runtime.thread, (autograd.is_recording(), autograd.is_training())
    trace = thread.trace
    is_next_turn = template.has_product and repeats(arrays)
    if trace and (is_next_turn or trace.mode != mode or not trace.steps):
        trace.launch()
        trace = None
    inputs, described = [], []
    for x in arrays:
        if type(x) in PROXIES:
            cell = x.cell
            inputs.append(cell if cell.array is None and cell.trace is trace else cell.value())
            described.append((cell.shape, FLOAT32, cell.trace.context))
            continue
        inputs.append(x)
        entry = known(x)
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
    if trace and not (trace.context is contexts[0] or trace.context == contexts[0]):
        trace.launch()
        trace = None
    if trace is None:
        trace = thread.trace = Trace(contexts[0], mode)
    for x in weights:
        trace.weights.add(id(real(x)))
    return trace.add(template, inputs, results)
