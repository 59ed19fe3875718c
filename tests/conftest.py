import gluon_mp  # noqa: F401  (before MXNet, which needs its shim on Python 3.12)

# isort: split
import gc
import os

import mxnet as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gluon_mp import amp
from gluon_mp._native import loader
from gluon_mp._runtime import operators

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
NATIVE = ("tests/native/", "tests/test_arrays.py", "tests/optimizer/test_fused_step_on_the_engine")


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
    amp.reset()


@pytest.fixture(autouse=True)
def small_products_are_mixed(request, monkeypatch):
    """The tests' models are tiny, and eager code would leave them to stock."""
    if "real_sizes" not in request.keywords:
        monkeypatch.setattr(operators, "SMALLEST_PRODUCT", 0)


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
