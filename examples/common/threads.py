"""Gives MXNet this process's share of the cores. Left alone, it takes half of them."""

import os

import joblib

_RANKS_HERE = os.getenv("HOROVOD_LOCAL_SIZE") or os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") or "1"
# Unlike os.cpu_count, joblib's count respects affinity masks and container quotas.
CORES = max(1, joblib.cpu_count() // int(_RANKS_HERE))

os.environ.setdefault("OMP_NUM_THREADS", str(CORES))
