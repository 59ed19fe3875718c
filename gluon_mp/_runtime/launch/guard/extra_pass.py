"""Runs the guard's extra forward pass, without changing weights, statistics or random state.

The exact test needs samples of values before they are rounded, so it compiles a second graph. That
costs several steps' time for a model that serves single requests. So in inference the native core
first screens the model's own compiled graph (src/core/screen.h, and `stock_screen.py` for the stock
operators in it), and the exact test runs only if the screen finds a suspicious layer.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from ...._arrays.casts import asnumpy
from ...._compiler import sampling
from ...._compiler.backends import GPU, NATIVE, Target
from ...._compiler.pipeline import lower, plan, without_collections
from ...._compiler.symbol_io import symbols
from ...._dtypes import BFLOAT16
from ...._ir.graph import Source
from ...._mxnet import cached_ops
from ...._mxnet.arrays import in_mode
from ...._mxnet.threads import with_own_generators
from ...._native import loader
from ... import scope
from ..input_specs import InputSpec
from .rounding_loss import fragile_layers
from .stock_screen import StockScreen

Inputs = Mapping[str, nd.NDArray]


class Launch(NamedTuple):
    """One call of a model: the arguments of `with_guard`, and the policy's 16-bit dtype."""

    #: A `launch.Model`.
    model: Any
    arrays: Sequence[nd.NDArray]
    specs: tuple[InputSpec, ...]
    target: Target
    dtype: str
    compile_model: Callable[..., Any]
    #: Gets the outputs of a screened pass that can serve as the call's own.
    outputs: list[nd.NDArray]


@without_collections()
def find_fragile_weights(launch: Launch) -> dict[str, float]:
    """Maps the input name of each weight to keep in float32 to its layer's relative error."""
    thread, target = scope.thread, launch.target
    inputs = dict(zip(launch.model.symbol.list_inputs(), launch.arrays, strict=True))
    is_serving = target.backend is NATIVE and not target.training
    fragile = {}
    if not (is_serving and not autograd.is_recording() and _passes_screen(launch, inputs)):
        sources = {
            name: Source(spec.dtype, x.shape, spec.role, is_sparse=spec.is_sparse)
            for (name, x), spec in zip(inputs.items(), launch.specs, strict=True)
        }
        graph = symbols.read(launch.model.symbol, sources)[0]
        wanted = sampling.plan_samples(graph, target.setting, target.training, thread.reader)
        if not wanted.layers:
            return {}
        samples = _take_samples(wanted, inputs, target)
        fragile = fragile_layers(wanted, samples, launch.dtype, not thread.has_safe_layers)
        if is_serving:  # a training step would at once allocate these pages again
            loader.loaded().gmp_release_memory()
            ctypes.CDLL(None).malloc_trim(0)
    if fragile:
        launch.outputs.clear()
    thread.has_safe_layers = bool(thread.blocks) and not fragile
    return fragile


def _passes_screen(launch: Launch, inputs: Inputs) -> bool:
    """Runs the model's own graph, and returns True if the screen finds no suspicious layer in it.

    Unless a layer is kept in float32, the call takes this pass's outputs, so screening adds no
    pass. A graph that draws random numbers is the exception: a pass that may be discarded must not
    use the user's generator.
    """
    compiled = launch.compile_model(launch.model, launch.arrays, launch.specs, launch.target)
    if (readers := sampling.stock_readers(compiled.planned, scope.thread.reader)) is None:
        return False
    stock_screen = StockScreen(readers, launch.dtype)
    # Return the heap's free pages first, so that the packed weights do not add to the peak memory.
    ctypes.CDLL(None).malloc_trim(0)
    screen = loader.loaded().gmp_screen
    suspicious_before = screen(1)
    try:
        if sampling.may_draw_random_numbers(compiled.planned):
            _run_isolated(compiled.symbol, inputs, False, stock_screen)
        else:
            cached_op = compiled.cached_op
            if readers:  # a hook cannot be taken off again, so it goes on a copy
                cached_op = _new_cached_op(compiled.symbol, launch.model.is_numpy, stock_screen)
            launch.outputs.extend(_run(cached_op, [launch.arrays[i] for i in compiled.positions]))
    finally:
        has_passed = screen(-1) == suspicious_before and stock_screen.has_passed
    return has_passed


def _take_samples(
    wanted: sampling.SamplePlan, inputs: Inputs, target: Target
) -> dict[sampling.Sample, np.ndarray]:
    policy = target.setting.policy
    if policy and target.backend is not GPU:
        # Use bfloat16, because after a float16 overflow all later samples would be NaN. On a GPU,
        # every sampled layer runs in float32 anyway.
        setting = replace(target.setting, policy=replace(policy, dtype=BFLOAT16))
        target = replace(target, setting=setting)
    planned = sampling.without_weight_cache(plan(wanted.graph(), target))
    results = _run_isolated(symbols.write(lower(planned, target)), inputs, target.training)
    samples = dict(zip(wanted.samples, map(asnumpy, results), strict=True))
    return samples | {sample: asnumpy(inputs[sample.value.node.name]) for sample in wanted.inputs}


def _new_cached_op(
    symbol: mx.sym.Symbol, is_numpy: bool, screen: StockScreen | None
) -> nd.CachedOp:
    cached_op = cached_ops.create(symbol, {}, [False] * len(symbol.list_inputs()), is_numpy)
    if screen and screen.readers:
        cached_ops.set_hook(cached_op, screen.see, sees_inputs=True)
    return cached_op


def _run_isolated(
    symbol: mx.sym.Symbol, inputs: Inputs, training: bool, screen: StockScreen | None = None
) -> list[nd.NDArray]:
    """Runs a lowered graph, and changes neither the random state nor any running statistics."""
    names = symbol.list_inputs()
    # On a GPU, BatchNorm updates its running statistics in any training pass, so it gets copies.
    copied = set(symbol.list_auxiliary_states()) if training else ()
    cached_op = _new_cached_op(symbol, False, screen)

    def run() -> list[nd.NDArray]:
        arrays = [inputs[name].copy() if name in copied else inputs[name] for name in names]
        with in_mode(False, training):
            return _run(cached_op, arrays)

    return with_own_generators(run)


def _run(cached_op: nd.CachedOp, arrays: list[nd.NDArray]) -> list[nd.NDArray]:
    results = cached_ops.run(cached_op, arrays, None)
    for result in results:
        result.wait_to_read()
    return results
