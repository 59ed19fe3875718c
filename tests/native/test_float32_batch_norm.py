"""The core trains a channels-first float32 BatchNorm, which stock's kernel would have to copy."""

import numpy as np
import pytest
from mxnet import io, mod, nd, sym
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native import program
from tests.support import Model, error, exact, floats, initialize, step

pytestmark = pytest.mark.skipif(not program.core(), reason="it tests the native core's kernel")
ENDINGS = [
    lambda F, x, norm: norm(x),
    lambda F, x, norm: F.relu(norm(x)),
    lambda F, x, norm: F.clip(norm(x) + x, -1, 2),
]


def natively(net, x, **options):
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize(static_alloc=True)
    with program.timed_layers() as layers:
        found = step(net, [x], **options)
    assert any(run.op == "batch_norm" for runs in layers.values() for run in runs)
    return found


@pytest.mark.parametrize("seed", range(24))
def test_it_matches_stock_to_float32s_last_bits(seed):
    rng = np.random.default_rng(seed)
    pixels = [[1], [7], [33], [4100], [5, 9], [70, 70], [3, 4, 5], [1, 1]][seed % 8]
    x = nd.array(rng.normal(0.5, 2, (rng.integers(4, 7), rng.choice([1, 3, 20]), *pixels)))
    norm = nn.BatchNorm(scale=seed % 5 > 0, use_global_stats=seed % 7 == 0)
    net = initialize(Model(ENDINGS[seed % 3], norm), x)
    options = {"train": seed % 11 != 1, "input_gradients": seed % 4 != 2}
    expected = step(net, [x], **options)
    actual = natively(net, x, **options)
    assert actual.keys() == expected.keys()
    assert max(error(actual[name], expected[name]) for name in expected) < 1e-4


def test_the_variance_is_accurate_beside_a_large_mean():
    x = exact((3, 2, 5000)) + nd.array([[[4096], [-1024]]])
    net = nn.BatchNorm(epsilon=1e-5, in_channels=2)
    net.initialize()
    wide = floats(x).astype(np.float64)
    centred = wide - wide.mean((0, 2), keepdims=True)
    expected = centred / np.sqrt(centred.var((0, 2), keepdims=True) + 1e-5)
    assert error(natively(net, x)["output 0"], expected) < 1e-3


@pytest.mark.parametrize("train", [True, False])
def test_a_channels_last_convolution_does_not_take_over_a_norm_of_another_axis(train):
    """Stock has no such convolution on a CPU, so the reference transposes around a plain one."""

    def channels_last(F, x, weight, norm):
        options = {"kernel": (1, 1), "num_filter": 4, "no_bias": True}
        if is_reference:
            y = F.Convolution(x.transpose((0, 3, 1, 2)), weight(x).reshape((4, 4, 1, 1)), **options)
            return norm(y.transpose((0, 2, 3, 1)))
        return norm(F.Convolution(x, weight(x).reshape((4, 1, 1, 4)), layout="NHWC", **options))

    class Weight(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.weight = self.params.get("weight", shape=(4, 4))

        def hybrid_forward(self, F, x, weight):
            return F.identity(weight)

    x, is_reference = exact((3, 4, 5, 4)), True
    net = initialize(Model(channels_last, Weight(), nn.BatchNorm()), x)
    expected = step(net, [x], train=train)
    is_reference = False
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize()
    actual = step(net, [x], train=train)
    assert max(error(actual[name], expected[name]) for name in expected) < 0.02


@pytest.mark.parametrize("bad", [np.inf, -np.inf])
def test_with_fixed_statistics_a_clipped_infinity_has_no_gradient(bad):
    x = exact((2, 3, 8))
    norm = nn.BatchNorm(use_global_stats=True, scale=False, center=False)
    net = initialize(Model(lambda F, x, norm: F.clip(norm(x), 0, 6), norm), x)
    x[0, 0, 1] = bad
    expected = step(net, [x])["input 0"]
    np.testing.assert_allclose(natively(net, x)["input 0"], expected, 1e-5, equal_nan=False)


@pytest.mark.parametrize("follows_layer", [False, True])
def test_weight_decay_does_not_shrink_a_fixed_gamma(follows_layer):
    def gamma_after_training():
        x = sym.var("data")
        x = sym.Convolution(x, kernel=(3, 3), num_filter=4) if follows_layer else x
        x = sym.Convolution(sym.BatchNorm(x, name="norm"), kernel=(3, 3), num_filter=4)
        module = mod.Module(sym.make_loss(x.square().mean()), label_names=None)
        module.bind([("data", (2, 4, 8, 8))])
        module.init_params()
        module.init_optimizer(optimizer_params={"learning_rate": 0.1, "wd": 0.1})
        for _ in range(5):
            module.forward_backward(io.DataBatch([exact((2, 4, 8, 8))]))
            module.update()
        return floats(module.get_params()[0]["norm_gamma"])

    expected = gamma_after_training()
    amp.init("bfloat16")
    np.testing.assert_allclose(gamma_after_training(), expected, 1e-6)
