"""`make test-cuda-host` runs these tests, with MXNet's GPU wheel over the stand-in for CUDA."""

import os

import pytest

from tests.cuda_host.support import CallLog, without_guards_verdict

if "CUDA_STAND_IN_LOG" not in os.environ:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def log():
    return CallLog(os.environ["CUDA_STAND_IN_LOG"])


@pytest.fixture(autouse=True)
def verdicts():
    with without_guards_verdict() as patch:
        yield patch
