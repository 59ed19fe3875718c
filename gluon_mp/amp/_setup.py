"""Turns mixed precision on and off, and gives a model's parameters their dtypes."""

import gc
from collections.abc import Iterable
from typing import Any, TypeVar

from mxnet.gluon import Block

from .. import _dtypes
from .._dtypes import FLOAT32, FLOATS, HALVES
from .._mxnet import blocks
from .._mxnet.registry import registered_name
from .._policy.levels import Policy, active_policy, make_policy, set_active_policy
from .._runtime import patch_table
from .._warnings import forget_warnings

AnyBlock = TypeVar("AnyBlock", bound=Block)


def init(
    target_dtype: Any = "float16",
    target_precision_ops: Iterable[str] | None = None,
    conditional_fp32_ops: Iterable[tuple[str, str, Iterable[Any]]] | None = None,
    fp32_ops: Iterable[str] | None = None,
    layout_optimization: bool = False,
    *,
    opt_level: str = "O1",
    loss_scale: float | str | None = None,
    keep_batchnorm_fp32: bool | None = None,
    master_weights: bool | None = None,
) -> None:
    """Turns mixed precision on, for models built before this call and after it.

    The three lists move operators, by name, into 16 bits or into float32; the operator table
    decides for the rest. `layout_optimization` keeps a hybridized Block's activations
    channels-last. The same call twice is harmless.
    """
    if isinstance(target_precision_ops, bool):  # init(dtype, True) can only mean the layout flag
        target_precision_ops, layout_optimization = None, target_precision_ops
    if layout_optimization not in (True, False):
        raise TypeError(f"layout_optimization must be True or False, not {layout_optimization!r}")
    policy = make_policy(
        target_dtype,
        opt_level,
        loss_scale,
        keep_batchnorm_fp32,
        master_weights,
        channels_last=bool(layout_optimization),
        **operator_overrides(target_precision_ops, conditional_fp32_ops, fp32_ops),
    )
    if active_policy() not in (None, policy):
        raise RuntimeError(
            f"amp.init was already called with other settings ({_difference(policy)}). Call "
            "amp.reset() first."
        )
    patch_table.install()
    set_active_policy(policy)


def _difference(policy: Policy) -> str:
    before, now = vars(active_policy()), vars(policy)
    return ", ".join(f"{k} was {before[k]!r}, not {now[k]!r}" for k in now if before[k] != now[k])


def operator_overrides(low: Any, conditional: Any, fp32: Any) -> dict[str, Any]:
    """A user's three lists of operators, as the fields of a policy."""
    low_ops, fp32_ops = _operators(low), _operators(fp32)
    if low_ops & fp32_ops:
        raise ValueError(
            f"{', '.join(sorted(low_ops & fp32_ops))} cannot run both in 16 bits and in float32; "
            "list each operator once"
        )
    conditions = set()
    for condition in conditional or ():
        if isinstance(condition, str) or len(condition) != 3:
            raise ValueError(
                "each of conditional_fp32_ops is (operator, attribute, [values]), "
                f"not {condition!r}"
            )
        op, key, values = condition
        values = [values] if isinstance(values, str) else values
        conditions.add((*_operators([op]), key, tuple(map(str, values))))
    return {"low_ops": low_ops, "fp32_ops": fp32_ops, "conditional_fp32_ops": frozenset(conditions)}


def _operators(names: Any) -> frozenset[str]:
    found = {
        name: registered_name(name) if isinstance(name, str) else None
        for name in ([names] if isinstance(names, str) else names or ())
    }
    unknown = [repr(name) for name, op in found.items() if op is None]
    if unknown:
        raise ValueError(
            f"MXNet has no operator {', '.join(unknown)}; use names such as 'Convolution' or "
            "'FullyConnected', as amp.list_lp16_ops gives them"
        )
    return frozenset(op for op in found.values() if op)


def reset() -> None:
    """Turns mixed precision off, and puts MXNet back as it was.

    Only a Block from `gluon_mp.cast` or `convert_hybrid_block` keeps, while it lives, the hooks
    that it runs on.
    """
    set_active_policy(None)
    if patch_table.keepers:
        gc.collect()
    if not patch_table.keepers:
        patch_table.uninstall()
    patch_table.release_memory()
    forget_warnings()


def cast(block: AnyBlock, dtype: Any) -> AnyBlock:
    """Casts a Block's parameters, before or after `initialize`, and returns the Block.

    Normalisation layers and constants stay float32. The Block takes and returns float32, and
    trains with AMP on or off.
    """
    name = _dtypes.name_of(dtype)
    if name not in FLOATS:
        raise ValueError(f"gluon_mp.cast takes float32, float16 or bfloat16, not {dtype!r}")
    _cast_parameters(block, name, keep_norms=True)
    if name in HALVES:
        keep_hooks_for(block)
    else:
        patch_table.keepers.discard(block)
    return block


def keep_hooks_for(block: Block) -> None:
    patch_table.install()
    patch_table.keepers.add(block)


def prepare(net: AnyBlock) -> AnyBlock:
    """Gives a model's parameters the dtypes of the opt level that `init` set, and returns it."""
    policy = active_policy()
    if policy is None:
        raise RuntimeError("amp.prepare applies an opt level; call amp.init(opt_level=...) first")
    _cast_parameters(net, policy.parameter_dtype, policy.keep_norm_fp32)
    return net


def _cast_parameters(block: Block, dtype: str, keep_norms: bool) -> None:
    if not isinstance(block, Block):
        raise TypeError(f"expected a Gluon Block, not {type(block).__name__}")
    patch_table.install()
    for param, role in blocks.parameter_roles(block).items():
        if param.dtype is None or _dtypes.name_of(param.dtype) in FLOATS:
            stays = role is blocks.Role.FIXED or (role is blocks.Role.NORM and keep_norms)
            param.cast(_dtypes.for_mxnet(FLOAT32 if stays else dtype))
