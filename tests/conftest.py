import gluon_mp  # noqa: F401  (before MXNet, which needs its shim on Python 3.12)

# isort: split
import gc
import math
import os

import mxnet as mx
import numpy as np
import pytest
from _pytest.runner import runtestprotocol
from hypothesis import HealthCheck, settings

from gluon_mp import amp
from gluon_mp._native import loader
from gluon_mp._runtime.frontends import executor_floor
from gluon_mp._runtime.frontends.eager import operators
from gluon_mp._runtime.launch import floor

os.environ["GLUON_MP_VERIFY"] = "1"  # every graph is verified after every pass

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


#: The tests whose results depend on the build of the native core.
NATIVE = (
    "tests/native/",
    "tests/arrays/test_arrays.py",
    "tests/optimizer/test_fused_step_on_the_engine",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(NATIVE) and "portable" not in item.nodeid:
            item.add_marker(pytest.mark.native)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """`amp.reset` collects garbage, which is slow while it has every imported module to search."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def stock_mxnet():
    """Every test starts seeded, and leaves MXNet as it found it."""
    mx.random.seed(0)
    np.random.seed(0)
    yield
    mx.npx.reset_np()
    amp.reset()


def pytest_configure(config):
    text = "tiny eager products and Modules run in 16 bits, as a user's large ones do"
    config.addinivalue_line("markers", f"no_size_threshold: {text}")


_SENT_TO_STOCK = pytest.StashKey[bool]()


def pytest_runtest_protocol(item, nextitem):
    """Runs a test on the routes that users get, and again if its models were too tiny for ours.

    A small eager product or Module goes to stock, so the first run may miss the 16-bit route.
    """
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = runtestprotocol(item, log=False, nextitem=nextitem)
    is_due = item.stash.get(_SENT_TO_STOCK, False) and "real_sizes" not in item.keywords
    if is_due and all(report.passed for report in reports):
        item.add_marker("no_size_threshold")
        item.add_report_section("call", "route", "This is the second run, with no_size_threshold.")
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.fixture(autouse=True)
def size_threshold(request, monkeypatch):
    """Notes whether the threshold sent a product to stock, or else removes the threshold."""

    def noting(is_small):
        def noted(*args):
            answer = is_small(*args)
            if answer:
                request.node.stash[_SENT_TO_STOCK] = True
            return answer

        return noted

    # The tests of the core's kernels must run those kernels.
    is_forced = request.node.get_closest_marker("no_size_threshold")
    if is_forced or request.node.nodeid.startswith("tests/native/"):
        monkeypatch.setattr(floor, "LEAST_CYCLES", math.inf)
    else:
        monkeypatch.setattr(floor.Floor, "applies", noting(floor.Floor.applies))
    if is_forced:
        monkeypatch.setattr(operators, "SMALLEST_PRODUCT", 0)
        monkeypatch.setattr(executor_floor, "SMALLEST_GRAPH", 0)
    else:
        monkeypatch.setattr(operators, "_is_small", noting(operators._is_small))
        monkeypatch.setattr(executor_floor, "is_too_little", noting(executor_floor.is_too_little))


@pytest.fixture(params=["bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["native", "portable"])
def lowering(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("GLUON_MP_NATIVE", "0")
    elif loader.absence():
        pytest.skip(f"no native core: {loader.absence()}")
    return request.param


@pytest.fixture(params=["eager", "hybridized"])
def hybrid(request):
    return request.param == "hybridized"
