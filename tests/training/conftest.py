import pytest


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def stored(request):
    """The dtype of the parameters."""
    return request.param
