"""Casts the values that enter or leave a function, whether they are arrays or symbols."""

import itertools
from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import nd

from .._dtypes import FLOATS
from .._graph import marks
from .._mxnet.arrays import dtype_of
from . import handoff

calls = itertools.count()


def is_floating(item: Any) -> bool:
    return isinstance(item, nd.NDArray) and item.stype == "default" and dtype_of(item) in FLOATS


def edge(role: str, call: int, dtype: str | None) -> Callable[[Any], Any]:
    """Casts an array. A symbol's dtype is not known yet, so it is marked for the precision pass."""
    positions = itertools.count()

    def convert(item: Any) -> Any:
        if isinstance(item, mx.sym.Symbol) and len(item.list_outputs()) == 1:
            is_numpy = type(item) is not mx.sym.Symbol
            mark = {marks.EDGE: f"{role}:{call}:{next(positions)}"}
            marked = mx.sym.identity(item.as_nd_ndarray(), attr=mark)
            return marked.as_np_ndarray() if is_numpy else marked
        if dtype and is_floating(item):
            return handoff.cast(item, dtype)
        return item

    return convert
