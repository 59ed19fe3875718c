import pytest

from gluon_mp import amp
from tests.gpu.simulated import Device


@pytest.fixture
def device():
    with Device() as simulated:
        yield simulated
        amp.reset()
