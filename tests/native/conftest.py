import pytest

from gluon_mp._native import loader


@pytest.fixture(autouse=True)
def native_core():
    if loader.absence():
        pytest.skip(f"no native core: {loader.absence()}")
