"""The guard finds a hidden offset that a later sum cancels, however that sum is written."""

import contextlib

import mxnet as mx
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._runtime.launch.guard.weight_status import guarded_in
from gluon_mp._runtime.scope import active_policy
from tests.runtime.launch.test_guard import normal, with_bias
from tests.support import error, floats

pytestmark = pytest.mark.filterwarnings("ignore:gluon_mp. keeping")

#: `u` and `v` are layers' results near the number `n`. `stored` is a parameter that holds it.
SUMS = {
    "u + -v": lambda F, u, v, stored, n: u + -v,
    "add_n": lambda F, u, v, stored, n: F.add_n(F.tanh(u), u, -v),
    "u - stored": lambda F, u, v, stored, n: F.broadcast_sub(u, stored) + F.tanh(v),
    "stored - u": lambda F, u, v, stored, n: F.broadcast_sub(stored, u) + F.tanh(v),
    "n - u": lambda F, u, v, stored, n: (n - u) + F.tanh(v),
    "u + -n": lambda F, u, v, stored, n: (u + -n) + F.tanh(v),
    "a constant array": lambda F, u, v, stored, n: u - F.ones_like(u) * n + F.tanh(v),
    "scaled first": lambda F, u, v, stored, n: (u * 16 - 16 * n) / 16 + F.tanh(v),
    "added later": lambda F, u, v, stored, n: (F.tanh(u - v) + n) - n,
}


class Summing(nn.HybridBlock):
    def __init__(self, add, offset):
        super().__init__()
        self.add, self.offset, self.last = add, offset, nn.Dense(32)
        self.first, self.second = (with_bias(nn.Dense(32), offset) for _ in range(2))
        self.stored = self.params.get("stored", shape=(1, 32), init=mx.init.Constant(offset))
        self.initialize(mx.init.Xavier())

    def hybrid_forward(self, F, x, stored):
        return self.last(F.tanh(self.add(F, self.first(x), self.second(x), stored, self.offset)))


@pytest.mark.no_size_threshold
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_the_result_is_float32s_and_only_an_offset_keeps_a_layer(name, training, offset, hybrid):
    net, x = Summing(SUMS[name], offset), normal((16, 32))
    expected = floats(net(x))
    amp.init("bfloat16")
    net.hybridize(hybrid)
    with autograd.record() if training else contextlib.nullcontext():
        actual = net(x)
    assert error(floats(actual), expected) < 0.02
    assert bool(guarded_in(net, active_policy())) == bool(offset)


def test_a_focal_loss_of_confident_predictions_keeps_no_layer():
    """Its 1 - p is small, but is computed in float32 from float32 sums."""
    net, x = nn.HybridSequential(), normal((16, 32))
    net.add(with_bias(nn.Dense(8), 6), nn.HybridLambda(lambda F, z: F.square(1 - F.sigmoid(z))))
    net.initialize()
    net.hybridize()
    amp.init("bfloat16")
    with autograd.record():
        net(x)
    nd.waitall()
    assert not guarded_in(net, active_policy())
