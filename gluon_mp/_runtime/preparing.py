"""Gives a model's parameters their dtypes, and flags the Blocks that stay float32."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from mxnet.gluon import Block, Constant, HybridBlock, Parameter, SymbolBlock

from .. import _dtypes
from .._arrays.casts import asnumpy
from .._dtypes import FLOAT32, FLOATS, HALVES
from .._mxnet.gluon import blocks, structure
from .._mxnet.registry import document_without_casts
from .._ops import definition
from .._policy.levels import Policy
from . import block_flags, install
from .frontends import hybrid

#: bfloat16 rounds a value of this size to a multiple of 1/2.
_LARGE_BIAS = 64


def require_block(block: object) -> None:
    if not isinstance(block, Block):
        raise TypeError(f"expected a Gluon Block, not {type(block).__name__}")


def prepare(block: Block, policy: Policy) -> None:
    cast_parameters(block, policy.parameter_dtype, policy.keep_norm_fp32)


def cast_parameters(block: Block, dtype: str, keep_norms: bool) -> None:
    require_block(block)
    slots = {name: slot for child in blocks.descendants(block) for name, slot in _slots(child)}
    for param in block.collect_params().values():
        slot = slots.get(param.name)
        # Constants, running statistics and other frozen tables, such as anchors, are never cast.
        is_table = param.grad_req == "null" and slot not in ("weight", "bias")
        stays = (
            is_table
            or isinstance(param, Constant)
            or (slot == "norm" and keep_norms)
            or (slot == "bias" and dtype in HALVES and _is_large(param))
            or blocks.is_kept(param)
        )
        _cast(param, FLOAT32 if stays else dtype)


def _slots(block: Block) -> Iterator[tuple[str, str]]:
    """Yields the name of each of a layer's own parameters, with "weight", "bias" or "norm"."""
    # A user's normalisation layer has no common base class, so only its name identifies it.
    is_norm = any("Norm" in kind.__name__ for kind in type(block).__mro__)
    for name, param in blocks.own_parameters(block).items():
        if is_norm or blocks.is_stock_layer(block):
            yield param.name, "norm" if is_norm else "bias" if name == "bias" else "weight"
    is_graph = isinstance(block, SymbolBlock)
    nodes = document_without_casts(blocks.traced_symbol(block)[0])["nodes"] if is_graph else []
    for node in nodes:
        op = definition(node["op"])
        for name, (index, *_) in zip(op.parameters, node["inputs"][1:], strict=False):
            if "gamma" in op.parameters:
                yield nodes[index]["name"], "norm"
            elif op.is_product:
                yield nodes[index]["name"], "bias" if name == "bias" else "weight"


def _cast(param: Parameter, dtype: str) -> None:
    # Stock's cast replaces the arrays even for the same dtype, and a program may hold the old ones.
    if param.dtype is None or _dtypes.name_of(param.dtype) in set(FLOATS) - {dtype}:
        with install.hold(*install.MIXED):
            param.cast(_dtypes.for_mxnet(dtype))


def _is_large(bias: Parameter) -> bool:
    """A large bias stays float32: a regressor's last one may hold the mean of its targets."""
    value = structure.value_of(bias)
    return value is not None and np.abs(asnumpy(value)).max(initial=0) >= _LARGE_BIAS


def hold_patches(block: Block, holds: bool = True) -> None:
    """Keeps the patches installed for as long as this Block or one of its parameters lives."""
    hold = install.hold(*install.MIXED) if holds else None
    for owner in block, *block.collect_params().values():
        blocks.attach(owner, "patches", hold)


def keep(chosen: Iterable[Block]) -> None:
    """Flags Blocks and their parameters to stay in float32."""
    for block in chosen:
        blocks.set_kept(block, True)
        for param in block.collect_params().values():
            blocks.set_kept(param, True)
            _cast(param, FLOAT32)
    block_flags.note_change()


@contextmanager
def keeping(net: Block, chosen: Sequence[Block]) -> Iterator[None]:
    """Applies `keep` within a scope only. `net` must be running on copies of its parameters."""
    owners = [*blocks.descendants(net), *net.collect_params().values()]
    before = [blocks.is_kept(owner) for owner in owners]
    hybrids = [block for block in blocks.descendants(net) if isinstance(block, HybridBlock)]
    traced = {
        block: hybrid.traces.pop(block) for block in hybrids if chosen and block in hybrid.traces
    }
    # A graph that is traced in the scope has the flags built in, so it must not outlive the scope.
    with blocks.on_own_graphs(hybrids if chosen else []):
        keep(chosen)
        try:
            yield
        finally:
            for owner, was_kept in zip(owners, before, strict=True):
                blocks.set_kept(owner, was_kept)
            block_flags.note_change()
            for block in hybrids if chosen else ():
                hybrid.traces.pop(block, None)
            hybrid.traces.update(traced)
