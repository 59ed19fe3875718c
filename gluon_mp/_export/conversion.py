"""Converts trained models for mixed-precision inference, and exports them.

A converted symbol holds stock operators only. Its 16-bit kernels need a GPU for float16, and a CPU
with AVX-512 for bfloat16. With `portable=True` it rounds in float32 arithmetic, which gives the
same numbers on any machine and no speed. By default it is portable where this machine needs that.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import mxnet as mx
from mxnet import nd
from mxnet.gluon import HybridBlock, SymbolBlock

from .._dtypes import HALVES
from .._graph import exported
from .._mxnet import blocks
from .._mxnet.arrays import dtype_of
from .._policy.levels import Policy, make_policy
from .._policy.overrides import operator_overrides
from .._runtime import exporting, preparing
from .._runtime.casts import convert
from .._runtime.compiled import Conversion

Arrays = Mapping[str, nd.NDArray]
Names = Iterable[str] | None


def _policy(target_dtype: Any, low: Any, fp32: Any, conditional: Any) -> Policy:
    overrides = operator_overrides(low, conditional, fp32)
    return make_policy(target_dtype, channels_last=True, **overrides)


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def convert_symbol(
    sym: mx.sym.Symbol,
    target_dtype: Any = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Any = None,
    excluded_sym_names: Names = None,
    data_names: Names = None,
    cast_optional_params: bool = False,
    *,
    portable: bool | None = None,
) -> mx.sym.Symbol:
    """The mixed-precision form of a float32 symbol. Save it with `remove_amp_cast=False`."""
    if not isinstance(sym, mx.sym.Symbol):
        raise TypeError(f"convert_symbol takes a Symbol, not {type(sym).__name__}")
    policy = _policy(target_dtype, target_dtype_ops, fp32_ops, conditional_fp32_ops)
    recipe = exporting.recipe(policy, portable, _names(excluded_sym_names))
    data = _names(data_names) or [name for name in sym.list_inputs() if name.startswith("data")]
    sources = exported.sources_of(sym, data, {})
    if cast_optional_params:
        narrow = exported.only_narrowed(sym, sources, recipe)
        sources = exported.stored_narrow(sources, narrow, policy.dtype)
    return exported.mixed(sym, sources, recipe)


def convert_model(
    sym: mx.sym.Symbol,
    arg_params: Arrays,
    aux_params: Arrays,
    target_dtype: Any = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Any = None,
    excluded_sym_names: Names = None,
    cast_optional_params: bool = False,
    *,
    portable: bool | None = None,
) -> tuple[mx.sym.Symbol, dict[str, nd.NDArray], dict[str, nd.NDArray]]:
    """`convert_symbol` for a model, with its parameters in the dtypes that the result needs."""
    if not isinstance(sym, mx.sym.Symbol):
        raise TypeError(f"convert_model takes a Symbol, not {type(sym).__name__}")
    data = [name for name in sym.list_inputs() if name not in {**arg_params, **aux_params}]
    lists = (target_dtype_ops, fp32_ops, conditional_fp32_ops, excluded_sym_names)
    result = convert_symbol(
        sym, target_dtype, *lists, data, cast_optional_params, portable=portable
    )
    needed = exported.sources_of(result, data, {})

    def converted(params: Arrays) -> dict[str, nd.NDArray]:
        narrow = {name for name in params if name in needed and needed[name].dtype in HALVES}
        return {n: convert(x, needed[n].dtype) if n in narrow else x for n, x in params.items()}

    return result, converted(arg_params), converted(aux_params)


def convert_bucketing_module(
    bucketing_mod: mx.mod.BucketingModule,
    target_dtype: Any = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Any = None,
    excluded_sym_names: Names = None,
    cast_optional_params: bool = False,
    *,
    portable: bool | None = None,
) -> mx.mod.BucketingModule:
    """A new module whose every bucket is converted, those that it has yet to meet too."""
    if not isinstance(bucketing_mod, mx.mod.BucketingModule):
        raise TypeError(f"expected a BucketingModule, not {type(bucketing_mod).__name__}")
    if not bucketing_mod.params_initialized:
        raise ValueError("the module has no parameters yet; bind and initialise it first")
    args, aux = bucketing_mod.get_params()

    def convert_bucket(sym: mx.sym.Symbol) -> tuple[mx.sym.Symbol, Arrays, Arrays]:
        nodes = {name.rsplit("_output", 1)[0] for name in sym.get_internals().list_outputs()}
        excluded = nodes.intersection(_names(excluded_sym_names))  # buckets differ in their nodes
        lists = (target_dtype_ops, fp32_ops, conditional_fp32_ops, excluded)
        options = (target_dtype, *lists, cast_optional_params)
        return convert_model(sym, args, aux, *options, portable=portable)

    return blocks.rebuilt_buckets(bucketing_mod, convert_bucket)


def convert_hybrid_block(
    block: HybridBlock,
    target_dtype: Any = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Any = None,
    excluded_sym_names: Names = None,
    ctx: mx.Context | list[mx.Context] | None = None,
    cast_optional_params: bool = False,
    *,
    portable: bool | None = None,
) -> SymbolBlock:
    """A mixed-precision copy of a hybridized Block that has run once, on `ctx` or its own devices.

    The copy needs no `amp.init`, runs on the native core, and exports as a mixed model.
    """
    if not isinstance(block, HybridBlock):
        raise TypeError(f"convert_hybrid_block takes a HybridBlock, not {type(block).__name__}")
    policy = _policy(target_dtype, target_dtype_ops, fp32_ops, conditional_fp32_ops)
    excluded = _names(excluded_sym_names)
    symbol, data = blocks.traced_symbol(block)
    sources = exported.sources_of(exported.plain(symbol), data, {})
    # This also checks the excluded names, now and not at the first call.
    narrow = exported.only_narrowed(symbol, sources, exported.Recipe(policy, True, excluded))
    preparing.hold_patches(result := blocks.symbol_copy(block, exporting.ConvertedBlock))
    result.conversion = Conversion(policy, excluded, portable)
    originals = block.collect_params()
    for name, param in result.collect_params().items():
        original = originals[name]
        values = blocks.reduced(original)
        dtype = policy.dtype if cast_optional_params and name in narrow else dtype_of(values)
        param.grad_req = original.grad_req
        blocks.give_value(param, convert(values, dtype), ctx or original.list_ctx())
    return result
