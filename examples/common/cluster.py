"""The processes of a run: one, the workers of a `dist_sync` kvstore, or Horovod's ranks."""

import os
from typing import Any

import mxnet as mx
import numpy as np

import gluon_mp
from gluon_mp.commands import InputError


class Cluster:
    """A run in a single process, and the base class for distributed runs.

    `trainer(...).step(n)` takes this process's batch size, and averages gradients over all ranks.
    """

    rank = 0
    size = 1
    local_rank = 0

    def __init__(self, kvstore: str) -> None:
        self.kvstore: Any = kvstore

    def sum(self, values: Any) -> np.ndarray:
        """Adds an array over the ranks, all of which must call this together."""
        return np.asarray(values, np.float64)

    def trainer(self, params: Any, optimizer: str, options: dict[str, Any], **kwargs: Any) -> Any:
        options = {**options, "rescale_grad": options.get("rescale_grad", 1.0) / self.size}
        # Update on the workers: a kvstore server would miss new learning rates and loaded states.
        return gluon_mp.Trainer(
            params, optimizer, options, self.kvstore, update_on_kvstore=False, **kwargs
        )


class _KVStoreCluster(Cluster):
    # Above any Trainer's keys, but low enough that MXNet's key-to-server hash cannot overflow.
    _FIRST_KEY = 200_000

    def __init__(self, kvstore: str) -> None:
        if "DMLC_PS_ROOT_URI" not in os.environ:
            raise InputError(
                f"--kvstore {kvstore} needs a scheduler, a server and the DMLC_* variables, but "
                "DMLC_PS_ROOT_URI is not set; docs/distributed.md shows how to launch them"
            )
        self.kvstore = mx.kv.create(kvstore)
        self.rank, self.size = self.kvstore.rank, self.kvstore.num_workers
        self._keys: dict[tuple[int, ...], int] = {}

    def sum(self, values: Any) -> np.ndarray:
        array = mx.nd.array(values, dtype=np.float64)
        if array.shape not in self._keys:
            self._keys[array.shape] = self._FIRST_KEY + len(self._keys)
            self.kvstore.init(self._keys[array.shape], mx.nd.zeros_like(array))
        self.kvstore.push(self._keys[array.shape], array)
        self.kvstore.pull(self._keys[array.shape], out=array)
        return array.asnumpy()


class _HorovodCluster(Cluster):
    def __init__(self) -> None:
        try:
            import horovod.mxnet as hvd
        except ImportError as error:
            raise InputError(
                f"--horovod needs Horovod built for MXNet ({error}); see docs/distributed.md"
            ) from error
        hvd.init()
        self._hvd, self.kvstore = hvd, "horovod"
        self.rank, self.size, self.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()

    def sum(self, values: Any) -> np.ndarray:
        return self._hvd.allreduce(mx.nd.array(values, dtype=np.float64), average=False).asnumpy()


def join(kvstore: str, horovod: bool) -> Cluster:
    if horovod:
        return _HorovodCluster()
    return _KVStoreCluster(kvstore) if kvstore.startswith("dist") else Cluster(kvstore)
