"""Gathers the inputs of a hybridized Block's graph as `HybridBlock._call_cached_op` does."""

import functools
import operator
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

from mxnet import nd, np
from mxnet.gluon import HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.block import _flatten, _regroup
from mxnet.util import is_np_array

_FORWARDS = HybridBlock.forward, SymbolBlock.forward
_second, _arrays_of = operator.itemgetter(1), operator.attrgetter("_data")
_handle_of, _method_of = operator.attrgetter("handle"), operator.attrgetter("data.__func__")
_PATCHES = "gluon_mp._mxnet.patches"


def build(block: HybridBlock, args: Sequence[Any]) -> nd.CachedOp:
    """The Block's `CachedOp`. On a first call, this traces the Block and initialises it."""
    if block._cached_op is None:
        block._build_cache(*args)
    return block._cached_op


def is_current(block: HybridBlock, cached_op: nd.CachedOp) -> bool:
    return block._cached_op is cached_op


def parameters(block: HybridBlock) -> list[Parameter]:
    return [source for is_data, source in block._cached_op_args if not is_data]


def structured(block: HybridBlock, results: list[nd.NDArray]) -> Any:
    """The graph's results, nested as the Block's `hybrid_forward` has returned them."""
    return results[0] if block._out_format == 0 else _regroup(results, block._out_format)


class GraphInputs:
    """Where each input of a Block's graph comes from. It keeps no Block or Parameter alive."""

    def __init__(self, block: HybridBlock) -> None:
        sources = block._cached_op_args
        #: The positions of the Block's arguments among the graph's inputs.
        self.places = [i for i, (is_data, _) in enumerate(sources) if is_data]
        self._order = [sources[i][1] for i in self.places]
        self._is_parameter = [not is_data for is_data, _ in sources]
        kind = type(block)
        is_stocks = (
            kind.forward in _FORWARDS and kind._call_cached_op is HybridBlock._call_cached_op
        )
        is_flat = all(each == 0 for each in block._in_format)
        self._flat_count = len(block._in_format) if is_stocks and is_flat else 0
        self._is_always_active = isinstance(block, SymbolBlock)

    def data(self, block: HybridBlock, args: Sequence[Any]) -> list[nd.NDArray] | None:
        """The arrays for `places`, or None unless `args` are nested as when they were traced."""
        flat, nesting = _flatten(args, "input")
        if nesting != block._in_format:
            return None
        arrays = [x for x in flat if x is not None]
        return [arrays[i] for i in self._order]

    def flat_data(self, block: HybridBlock, args: Sequence[Any]) -> list[nd.NDArray] | None:
        """As `data`, but None unless `block(*args)` does nothing but run the graph on arrays."""
        if block._forward_hooks or block._forward_pre_hooks or block._callback:
            return None
        if not (block._active or self._is_always_active) or "forward" in vars(block):
            return None
        wanted = np.ndarray if is_np_array() else nd.NDArray
        if len(args) != self._flat_count or set(map(type, args)) != {wanted}:
            return None
        is_alike = bool(block._cached_op.is_np_sym) == (wanted is np.ndarray)
        return list(map(args.__getitem__, self._order)) if is_alike else None

    def identity(self, block: HybridBlock) -> list[Any] | None:
        """A list that compares equal for as long as the parameters have the very same arrays.

        None if a parameter has no arrays, or a `data` method of its own, which may return any.
        """
        params = list(map(_second, compress(block._cached_op_args, self._is_parameter)))
        try:
            if all(map(_is_stocks, set(map(_method_of, params)))):
                return list(map(_handle_of, chain.from_iterable(map(_arrays_of, params))))
        except (AttributeError, TypeError):
            pass
        return None


@functools.lru_cache(16)
def _is_stocks(function: Any) -> bool:
    """Whether a `Parameter.data` is MXNet's own, or that with our patches around it."""
    while function.__globals__["__name__"] == _PATCHES:
        function = function.__wrapped__
    return bool(function.__globals__["__name__"] == Parameter.__module__)
