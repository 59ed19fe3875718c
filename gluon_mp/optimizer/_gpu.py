"""On a GPU, routes updates to MXNet's own operators that take many tensors at once."""

from collections.abc import Callable
from typing import Any

import mxnet as mx

from .._dtypes import FLOAT16, FLOAT32
from .._mxnet.arrays import dtype_of
from ._state import Update, classic, refresh_master
from ._stock_states import as_stock

_MULTI_TENSOR = (mx.optimizer.SGD, mx.optimizer.LARS, mx.optimizer.LAMB)
# The most that LAMB's operator takes; SGD's takes 60.
_MAX_TENSORS = 45


def update_in_groups(
    optimizer: Any, updates: list[Update], before_each: Callable[[], None]
) -> list[Update]:
    """Makes the updates that `multi_*` and `multi_mp_*` operators can take; returns the others."""
    stock = next((kind for kind in _MULTI_TENSOR if isinstance(optimizer, kind)), None)
    if stock is None or optimizer.aggregate_num <= 1:
        return updates
    groups: dict[str, list[Any]] = {FLOAT32: [], FLOAT16: []}
    others = []
    for update in updates:
        index, weight, grad, state = update
        dtype = FLOAT32 if state.master is None else FLOAT16
        fits = all(dtype_of(x) == dtype and x.stype == "default" for x in (weight, grad))
        # The stock methods expect a master exactly when the flag is set.
        if fits and (state.master is None or optimizer.multi_precision):
            if isinstance(state.master, mx.nd.NDArray):
                refresh_master(state.master, classic(weight))
            groups[dtype].append(
                (index, classic(weight), classic(grad), as_stock(optimizer, state))
            )
        else:
            others.append(update)
    for group in groups.values():
        for start in range(0, len(group), _MAX_TENSORS):
            before_each()
            columns = zip(*group[start : start + _MAX_TENSORS], strict=True)
            stock.update_multi_precision(optimizer, *map(list, columns))
    return others
