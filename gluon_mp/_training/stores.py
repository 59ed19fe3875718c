"""The engines that sum gradients: MXNet's kvstores, and Horovod behind the same interface."""

from collections import Counter
from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from .._dtypes import FLOAT32, HALVES
from .._mxnet.arrays import dtype_of
from .._runtime.casts import convert
from .._runtime.half_parameters import copy_as

# Stock trainers number their keys from 0, and MXNet's choice of a server overflows at 215,000.
_FIRST_KEY = 50_000
_keys_taken: Counter[str] = Counter()


def reserve_keys(kind: str, count: int) -> int:
    """The first of `count` keys of their own, alike on ranks that start their trainers alike."""
    _keys_taken[kind] += count
    return _FIRST_KEY + _keys_taken[kind] - count


class HorovodStore(mx.kvstore.KVStoreBase):
    """Sums over Horovod's ranks as `dist_sync` does over its workers."""

    def __init__(self, process_set: Any = None) -> None:
        try:
            import horovod.mxnet as hvd
        except ImportError as error:
            raise ImportError(
                f"kvstore='horovod' needs Horovod built for MXNet ({error}). Run "
                "`HOROVOD_WITH_MXNET=1 pip install --no-build-isolation horovod`."
            ) from error
        if not hvd.is_initialized():
            hvd.init()
        self._hvd = hvd
        self._ranks = process_set or hvd.global_process_set

    @property
    def type(self) -> str:
        return "horovod"

    @staticmethod
    def is_capable(capability: str) -> bool:
        return False

    def broadcast(self, key: int, value: nd.NDArray, out: Any, priority: int = 0) -> None:
        value.copyto(out[0])
        if self._ranks.included():
            root = min(self._ranks.ranks or [0])
            self._hvd.broadcast_(out[0], root, f"gluon_mp.{key}", process_set=self._ranks)

    def pushpull(self, key: int, value: Any, out: Any = None, priority: int = 0) -> None:
        self._hvd.allreduce_(value[0], average=False, name=f"gluon_mp.sum{key}", priority=priority)


def is_horovod(thing: Any) -> bool:
    """Whether a trainer or an optimizer is of one of Horovod's classes."""
    return any(kind.__module__.startswith("horovod.") for kind in type(thing).__mro__)


def kind_of(kvstore: Any) -> str:
    """The type of a kvstore that is given by name or as an object; empty for None."""
    return (kvstore if isinstance(kvstore, str) else getattr(kvstore, "type", "")).strip().lower()


def has_optimizer(kvstore: Any) -> bool:
    return getattr(kvstore, "_updater", None) is not None


def share(kvstore: Any, key: int, arrays: list[nd.NDArray]) -> None:
    """Opens `key`, and gives every device of every rank the first one's values."""
    dtype = dtype_of(arrays[0])
    with autograd.pause():
        # The key carries gradients later, and those travel in float32.
        wide = [copy_as(x, FLOAT32) if dtype in HALVES else x for x in arrays]
        kvstore.broadcast(key, wide[0].copy(), wide)
        for array, received in zip(arrays, wide, strict=True):
            # A worker's first push can overtake this pull, which would then fetch the gradients.
            received.wait_to_read()
            if received is not array:
                convert(received, dtype, out=array)


def add_up(kvstore: Any, key: int, grads: list[nd.NDArray], priority: int) -> None:
    """Replaces each array with the sum over all devices and ranks."""
    if grads[0].stype == "default":
        kvstore.pushpull(key, grads, priority=priority)
    else:
        kvstore.push(key, grads, priority=priority)
        kvstore.pull(key, grads, priority=priority, ignore_sparse=False)
