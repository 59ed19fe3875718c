"""Everything that gluon_mp changes in MXNet, and what needs each change."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
from mxnet import autograd, nd
from mxnet.base import _LIB
from mxnet.gluon import Block, Constant, HybridBlock, Parameter, ParameterDict
from mxnet.ndarray import ndarray, register, utils
from mxnet.ndarray.numpy import _api_internal
from mxnet.numpy import multiarray

from .._arrays import bfloat16_arrays as arrays
from .._arrays import half_parameters as halves
from .._mxnet import patches
from .._mxnet.gluon import shortcuts
from .._mxnet.patches import Hold, Patch
from .._mxnet.trainers import StockTrainer
from . import lazy, scope, statistics
from .frontends import backward, blocks, executor, executor_groups, exporting, hybrid
from .frontends.eager import changing, operators, templates, trace
from .launch import input_specs, launch
from .launch.guard import new_weights

Original = Callable[..., Any]

#: Set by `amp.init`. Called with each new `gluon.Trainer`, and each Module that gets an optimizer.
on_trainer: Callable[[Any], None] | None = None
on_module: Callable[[Any], None] | None = None


def _data(original: Original, param: Parameter, ctx: mx.Context | None = None) -> Any:
    array = original(param, ctx)
    input_specs.track(param, array)
    if param.grad_req == "null" and autograd.is_training():
        statistics.before_use(param)
    return array


def _set_data(original: Original, param: Parameter, data: Any) -> None:
    statistics.forget(param)
    halves.set_data(original, param, data)
    new_weights.after_set(param)


def _load_init(original: Original, param: Parameter, *args: Any, **kwargs: Any) -> None:
    halves.load_init(original, param, *args, **kwargs)
    new_weights.after_load(param)


def _reduce(original: Original, param: Parameter) -> nd.NDArray:
    # Under `gluon-mp run` the program never asked for 16 bits, and its files must load in stock.
    return halves.reduce(original, param, as_float32=blocks.on_model is not None)


def _new_trainer(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if on_trainer:
        on_trainer(trainer)


def _new_optimizer(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if on_module:
        on_module(module)


#: For a Trainer that may skip a step, and must then restore running statistics.
STATISTICS = (
    Patch(Parameter, "data", _data),
    Patch(Parameter, "set_data", _set_data),
    Patch(HybridBlock, "_call_cached_op", hybrid.call_block),
)

#: For `amp.init`, and for a Block with 16-bit parameters.
MIXED = (
    *STATISTICS,
    # The three front ends. Every `nd` and `np` operator function calls `_imperative_invoke`.
    Patch(register, "_imperative_invoke", operators.invoke),
    Patch(nd.CachedOp, "__call__", hybrid.call_graph),
    Patch(mx.executor.Executor, "forward", executor.forward),
    Patch(mx.executor.Executor, "backward", executor.backward),
    # Tells the guard that an executor's weights have been replaced.
    Patch(mx.executor.Executor, "copy_params_from", new_weights.copy_params),
    # Executors that share memory.
    Patch(mx.executor.Executor, "reshape", executor_groups.reshape),
    Patch(mx.sym.Symbol, "bind", executor_groups.bind),
    Patch(mx.sym.Symbol, "simple_bind", executor_groups.bind),
    # Casts at the edges of Blocks, and calls that bypass `_imperative_invoke`.
    Patch(Block, "__call__", blocks.call_block),
    Patch(autograd.Function, "__call__", blocks.call_function),
    Patch(_api_internal, "tensordot", blocks.tensordot),
    Patch(nd.NDArray, "reshape", blocks.reshape),
    Patch(nd.NDArray, "__getitem__", blocks.view),
    Patch(mx.np.ndarray, "__getitem__", blocks.view),
    # A deferred result answers these properties without being computed.
    Patch(nd.NDArray, "__getattr__", lazy.missing_attribute),
    Patch(nd.NDArray, "shape", lazy.shape),
    Patch(mx.np.ndarray, "shape", lazy.shape),
    Patch(nd.NDArray, "dtype", lazy.dtype),
    Patch(nd.NDArray, "stype", lazy.stype),
    *(Patch(c, n, lazy.device) for c in (nd.NDArray, mx.np.ndarray) for n in ("context", "ctx")),
    # Quicker forms of stock's checks, which pay for the other patches.
    Patch(nd.NDArray, "__setitem__", shortcuts.assign),
    Patch(register, "_verify_all_legacy_ndarrays", shortcuts.check_legacy_arguments),
    Patch(register, "_verify_all_np_ndarrays", shortcuts.check_numpy_arguments),
    Patch(mx.gluon.block, "_check_all_np_ndarrays", shortcuts.check_numpy_results),
    Patch(mx.gluon.block, "_gather_type_ctx_info", shortcuts.describe_inputs),
    # Calls that must flush deferred operators first. Writes need no patch: see `_native/watch.py`.
    Patch(_LIB, "MXAutogradBackwardEx", backward.around),
    Patch(_LIB, "MXAutogradMarkVariables", blocks.mark_variables),
    Patch(autograd._RecordingStateScope, "__exit__", blocks.leave_recording),
    Patch(_LIB, "MXNDArrayWaitAll", blocks.after_deferred),
    Patch(_LIB, "MXRandomSeed", blocks.after_deferred),
    Patch(_LIB, "MXRandomSeedContext", blocks.after_deferred),
    # 16-bit Parameters.
    Patch(Parameter, "__init__", halves.construct),
    Patch(Parameter, "cast", halves.cast),
    Patch(Parameter, "_finish_deferred_init", halves.finish_deferred_init),
    Patch(Parameter, "_init_impl", halves.init_impl),
    Patch(Parameter, "_init_grad", halves.init_grad),
    Patch(Parameter, "_load_init", _load_init),
    Patch(Parameter, "_reduce", _reduce),
    Patch(Parameter, "zero_grad", halves.zero_grad),
    Patch(ParameterDict, "get", halves.retrieve),
    Patch(ParameterDict, "zero_grad", halves.zero_grads),
    Patch(Parameter, "__repr__", halves.describe),
    Patch(Constant, "__repr__", halves.describe),
    # bfloat16 arrays.
    Patch(nd.NDArray, "__repr__", halves.show_values),
    Patch(nd.NDArray, "asnumpy", arrays.asnumpy),
    Patch(nd.NDArray, "_sync_copyfrom", arrays.copy_from),
    Patch(ndarray, "array", arrays.array),
    Patch(utils, "_array", arrays.array),
    Patch(multiarray, "array", arrays.array),
    Patch(mx.np, "array", arrays.array),
    Patch(_api_internal, "zeros", arrays.zeros),
    Patch(multiarray, "_new_alloc_handle", arrays.allocate),
    # Files.
    Patch(HybridBlock, "export", exporting.export_block),
)

#: For `amp.init`, which gives a Module the fused step.
MODULES = (Patch(mx.mod.Module, "init_optimizer", _new_optimizer),)
#: For `amp.init(adopt_trainers=True)`.
TRAINERS = (Patch(StockTrainer, "__init__", _new_trainer),)

#: The functions of `mxnet.contrib.amp` that `gluon-mp run` replaces. Theirs would undo our patches.
STOCK_AMP_NAMES = (
    *("init", "init_trainer", "scale_loss", "unscale"),
    *("convert_hybrid_block", "convert_model", "convert_symbol"),
)


def stock_amp(replacements: Mapping[str, Original]) -> list[Patch]:
    def around(name: str) -> Original:
        return lambda original, *args, **kwargs: replacements[name](*args, **kwargs)

    package = importlib.import_module("mxnet.contrib.amp")
    return [
        Patch(o, name, around(name)) for o in (package, package.amp) for name in STOCK_AMP_NAMES
    ]


def parameter_access(note: Callable[[Parameter], None]) -> list[Patch]:
    """For `gluon-mp run` at O2: calls `note` when code outside Blocks gets a parameter's arrays."""

    def around(original: Original, param: Parameter, *args: Any, **kwargs: Any) -> Any:
        arrays = original(param, *args, **kwargs)
        if not scope.thread.blocks:
            note(param)
        return arrays

    return [Patch(Parameter, name, around) for name in ("data", "grad", "list_data", "list_grad")]


def custom_operators(look_up: Original) -> list[Patch]:
    """For automatic loss scaling: wraps attribute look-up, to catch each subclass's `backward`."""
    return [
        Patch(c, "__getattribute__", look_up) for c in (autograd.Function, mx.operator.CustomOp)
    ]


def array_reads(by_operator: Original, by_host: Original) -> list[Patch]:
    """For gradients that must not be read: wraps every operator call and every copy to NumPy."""
    return [
        Patch(register, "_imperative_invoke", by_operator),
        Patch(_LIB, "MXNDArraySyncCopyToCPU", by_host),
    ]


def hold(*wanted: Patch) -> Hold:
    """Installs these patches, for as long as the result lives or until it is released."""
    input_specs.note_change()  # `attach_grad` may have been called while they were off
    return Hold(patches.installed, wanted)


def is_mixed() -> bool:
    return MIXED[-1] in patches.installed


def clear_caches() -> None:
    for cache in hybrid.traces, executor_groups.converted, launch.tally:
        cache.clear()
    changing.forget_all()
    templates.cached_template.cache_clear()
    trace.model_of.cache_clear()
