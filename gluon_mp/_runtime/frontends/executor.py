"""The front end for executors and Modules: launches their symbol on the arrays that stock bound."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from mxnet import MXNetError, autograd, nd

from ..._arrays.casts import convert
from ..._dtypes import FLOAT32, HALVES
from ..._mxnet import binding
from ..._mxnet.arrays import dtype_of, invoke
from ..._mxnet.cached_ops import handles_of
from ..._native import watch
from ..._policy.levels import Policy
from ..._warnings import warn_once
from .. import scope
from ..launch.input_specs import tracked_arrays, wants_gradient
from ..launch.launch import launch, tally
from .backward import freeing_activations
from .executor_groups import TOO_SMALL, binding_of, converted, why_stock

Original = Callable[..., Any]
_ATTRIBUTE, _WEIGHTS = "_gluon_mp", "_gluon_mp_weights"
#: How many executors of a group keep a recorded pass whose `backward` has not been called yet.
_MOST_RECORDED = 4
#: Called with an executor and `is_train` once its inputs are set, for `gluon-mp run --explain`.
before_forward: Callable[[Any, bool], None] | None = None


class _Bound:
    """Our state for one executor. It is stored on the executor, and freed with it."""

    def __init__(self, executor: Any) -> None:
        found = binding_of(executor)
        self.group, self.model, self.trains = found.group, found.model, found.trains
        #: Whether the last forward pass was ours, and its mode.
        self.is_ours = self.is_recorded = self.was_training = False
        #: The results of that pass, while it is recorded; and whether `backward` has used them.
        self.results: list[nd.NDArray] = []
        self.has_run_backward = False
        #: After a forward pass that was not recorded, it detects writes to the inputs.
        self.watch: watch.Watch | None = None
        self._binding, self._arguments, self._repeats = found, found.arguments, found.repeats
        self._arrays = [argument.array for argument in self._arguments.values()]

    def run(self, recording: bool, training: bool) -> list[nd.NDArray]:
        self.results, self.watch, self.is_ours = [], None, False
        self._free_others(recording)
        tracked_arrays.update(self._arguments)
        with autograd.record(training) if recording else autograd.pause(training):
            results = self._repeats.run(self.model)
            results = results or launch(self.model, self._arrays, repeats=self._repeats)
        self.is_ours, self.is_recorded, self.was_training = True, recording, training
        self.results, self.has_run_backward = results if recording else [], False
        if self.trains and not recording:
            self.watch = watch.Watch(copies=False)
            self.watch.add(self._handles)
        return results

    def _free_others(self, recording: bool) -> None:
        """Frees the group's finished passes. In stock, this pass would overwrite their memory."""
        others = [other for ref in self.group.recorded if (other := ref()) and other.results]
        for age, other in enumerate(reversed(others), 1):
            if other.has_run_backward or age >= _MOST_RECORDED:
                other.results = []
        kept = [other for other in others if other.results] + [self] * recording
        self.group.recorded = list(map(weakref.ref, kept))

    @functools.cached_property
    def _handles(self) -> Any:
        return handles_of(self._arrays)


def _policy_for(executor: Any) -> Policy | None:
    conversion = (
        binding_of(executor).model.conversion if converted or _ATTRIBUTE in vars(executor) else None
    )
    return conversion.policy if conversion else scope.casting_policy()


def _has_new_weights(executor: Any) -> bool:
    """Whether a weight has been written since stock first ran an executor that never trains.

    Stock fuses such a graph's dense layers, and they may go on using their copy of the old weight.
    """
    found = binding_of(executor)
    if found.trains or not watch.is_available():
        return not found.trains
    if _WEIGHTS not in vars(executor):
        names = found.group.parameter_names(found.model, found.arrays)
        setattr(executor, _WEIGHTS, watch.Watch(copies=False))
        getattr(executor, _WEIGHTS).add(handles_of([found.arrays[x].array for x in names]))
    return bool(getattr(executor, _WEIGHTS).count_written())


def forward(original: Original, executor: Any, is_train: bool = False, **inputs: Any) -> Any:
    policy = _policy_for(executor)
    why = why_stock(executor, policy) if policy else ""
    if policy and why in ("", TOO_SMALL):
        binding.feed(executor, inputs)
        inputs = {}
        if before_forward:
            before_forward(executor, bool(is_train))
        why = "" if why and _has_new_weights(executor) else why
    elif why:
        warn_once(f"a Module or executor that {why} runs as stock's, without 16 bits.")
    if why:
        tally[f"its executor {why.rstrip(',')}"].add("all")
    if why or not policy:
        if _ATTRIBUTE in vars(executor):
            getattr(executor, _ATTRIBUTE).is_ours = False
        return original(executor, is_train, **inputs)
    bound = vars(executor).get(_ATTRIBUTE) or vars(executor).setdefault(
        _ATTRIBUTE, _Bound(executor)
    )
    # Inference is not recorded, to save memory. If `backward` follows, it repeats the forward pass,
    # which is safe only where a watch can tell that no input has changed.
    recording = bound.trains and (bool(is_train) or not watch.is_available())
    results = bound.run(recording, bool(is_train))
    with autograd.pause():
        for result, out in zip(results, executor.outputs, strict=True):
            if dtype_of(out) in HALVES:
                convert(result, dtype_of(out), out)
            else:
                invoke("_copyto", [result], out)
    return executor.outputs


def backward(
    original: Original, executor: Any, out_grads: Any = None, is_train: bool = True
) -> None:
    bound = getattr(executor, _ATTRIBUTE, None)
    if bound is None or not bound.is_ours:
        original(executor, out_grads, is_train)
        return
    if not bound.trains:
        return
    given = binding.head_gradients(executor, out_grads, len(executor.outputs))
    given = _checked(executor, given)
    if bound.is_recorded and not bound.results:
        raise MXNetError(
            "another executor that shares this one's memory has run since its forward pass. Call "
            "forward again before backward."
        )
    if bound.is_recorded:
        # A loss head's backward pass reads its output, which the program may have changed.
        with autograd.pause():
            for result, out in zip(bound.results, executor.outputs, strict=True):
                if dtype_of(out) == dtype_of(result) and wants_gradient(result):
                    invoke("_copyto", [out], result.detach())
    elif bound.watch and bound.watch.count_written():
        raise MXNetError(
            "an input of this executor was written after the forward pass, which had "
            "is_train=False and so kept nothing for backward. Call backward before the write."
        )
    else:
        bound.run(recording=True, training=False)
    heads = [
        (
            result,
            convert(gradient.as_in_context(result.context), FLOAT32)
            if gradient is not None and dtype_of(result) == FLOAT32
            else gradient,
        )
        for result, gradient in zip(bound.results, given, strict=True)
        if wants_gradient(result)
    ]
    bound.has_run_backward = True
    if heads:
        results, gradients = map(list, zip(*heads, strict=True))
        # Stock allows a second backward pass, so retain the graph, but not its activations.
        with freeing_activations():
            autograd.backward(results, gradients, retain_graph=True, train_mode=bound.was_training)


def _checked(executor: Any, given: list[Any]) -> list[Any]:
    """Refuses the head gradients that stock's executor does, and drops those that it ignores."""
    needed = binding.outputs_with_head_gradients(executor)
    for i in needed:
        name, shape = binding.symbol_of(executor).list_outputs()[i], executor.outputs[i].shape
        if given[i] is None:
            raise MXNetError(
                f"{name} is not a loss, so backward needs a head_gradient for it. To minimise it, "
                "pass it through make_loss."
            )
        if given[i].shape != shape:
            raise MXNetError(f"{name} has shape {shape}, and its head gradient {given[i].shape}")
    return [gradient if i in needed else None for i, gradient in enumerate(given)]
