import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """`amp.reset` collects garbage, which is slow while it has every imported module to search."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def stored(request):
    """The dtype of the parameters."""
    return request.param
