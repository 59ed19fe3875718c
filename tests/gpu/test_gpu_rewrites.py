"""Folding, channels-last BatchNorm and cached weights on the simulated device, against float32."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native.cudnn import self_check
from gluon_mp._native.cudnn.library import OPERATOR, register
from tests.gpu.simulated import gpu
from tests.support import Model, assert_close, error, exact, floats, initialize, sequence, step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
needs_operator = pytest.mark.skipif(not register(), reason="the cuDNN operator is not compiled")
REFUSAL = self_check.refusal


def on_both(net, x, train, **options):
    """The results and gradients of one step: on the simulated device, and in stock float32."""
    expected = step(net, [x], train)
    amp.init("float16", layout_optimization=True, guard=False, **options)
    net.collect_params().reset_ctx(gpu())
    amp.prepare(net).hybridize()
    with gpu():
        return step(net, [x.as_in_context(gpu())], train), expected


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "layer, options, shape, folds",
    [
        (lambda: nn.Conv2D(8, 3), {}, (2, 4, 6, 6), True),
        (lambda: nn.Conv2D(8, 1, groups=2, use_bias=False), {"scale": False}, (2, 4, 6, 6), True),
        (lambda: nn.Conv2D(8, 3, 2), {"epsilon": 0.5}, (2, 4, 7, 7), True),
        (lambda: nn.Conv2DTranspose(8, 2, 2), {}, (2, 4, 3, 3), True),
        (lambda: nn.Conv2DTranspose(8, 2, 2, groups=2, in_channels=4), {}, (2, 4, 3, 3), False),
    ],
)
def test_a_frozen_batch_norm_is_folded_with_its_gradients(
    device, layer, options, shape, folds, level
):
    norm, x = nn.BatchNorm(use_global_stats=True, **options), exact(shape)
    net = initialize(
        sequence(layer(), norm, nn.Activation("tanh"), nn.Conv2D(4, 1), nn.Dense(3)), x
    )
    assert_close(*on_both(net, x, True, opt_level=level), "float16", roundings=8)
    assert device.in_graphs["BatchNorm"] == (not folds)


@pytest.mark.parametrize("is_folded", [False, True])
def test_in_inference_the_gradients_take_the_statistics_as_constants(device, hybrid, is_folded):
    """cuDNN's backward pass would use the batch's statistics. Here the reference is NumPy."""
    first, norm, x = nn.Conv2D(4, 1, use_bias=False), nn.BatchNorm(), exact((3, 4, 5, 5))
    between = [] if is_folded else [Model(lambda F, h: h + h)]
    net = initialize(sequence(first, *between, norm, nn.Dense(3, use_bias=False)), x)
    kernel, gamma, _, mean, variance, head = (
        floats(p.data()) for p in net.collect_params().values()
    )
    kernel = kernel[..., 0, 0] * (1 + len(between))
    dy = (floats(exact((3, 3), 50)) @ head).reshape(x.shape)  # 50 is the seed that `step` uses
    centred = np.einsum("oi,nihw->nohw", kernel, floats(x)) - mean[:, None, None]
    inverse = (variance + 1e-5) ** -0.5
    expected = {
        "input 0": np.einsum("oi,o,nohw->nihw", kernel, gamma * inverse, dy),
        norm.gamma.name: (dy * centred).sum((0, 2, 3)) * inverse,
        norm.beta.name: dy.sum((0, 2, 3)),
        norm.running_mean.name: mean,
    }
    amp.init("float16", layout_optimization=True, guard=False)
    net.collect_params().reset_ctx(gpu())
    net.hybridize(hybrid)
    with gpu():
        actual = step(net, [x.as_in_context(gpu())], train=False)
    assert_close({name: actual[name] for name in expected}, expected, "float16", roundings=8)
    assert bool(device.in_graphs["BatchNorm"]) != is_folded


def small_net():
    layers = nn.Conv2D(8, 3), nn.BatchNorm(), nn.Activation("tanh"), nn.Conv2D(8, 1), nn.Dense(3)
    return initialize(sequence(*layers), X)


X = exact((4, 4, 6, 6))


@needs_operator
def test_without_cudnn_batch_norm_stays_channels_first_and_says_why(device, monkeypatch):
    monkeypatch.setattr(self_check, "refusal", REFUSAL)
    with pytest.warns(UserWarning, match="stays channels-first.*MXNet has no cudnnGetVersion"):
        actual, expected = on_both(small_net(), X, True)
    assert error(actual["input 0"], expected["input 0"]) < 0.003
    assert device.in_graphs["BatchNorm"] and not device.in_graphs[OPERATOR]


def train_once(net):
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    with autograd.record():
        y = net(X.as_in_context(net[0].weight.data().context))
    y.backward()
    trainer.step(4)


def write_in_a_bulk(net):
    with mx.engine.bulk(8):
        net[1].gamma.data()[:] *= 2
        net(X.as_in_context(gpu()))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[0].weight.set_data(net[0].weight.data() * -1),
        lambda net: net[1].running_mean.data()[2:].__iadd__(1),
        lambda net: net[1].collect_params().initialize(ctx=gpu(), force_reinit=True),
        write_in_a_bulk,
        train_once,
    ],
)
def test_inference_folds_once_for_each_change_of_the_weights(device, hybrid, change):
    net, x = small_net(), X.as_in_context(gpu())
    net.collect_params().reset_ctx(gpu())
    net.hybridize(hybrid)
    amp.init("float16", layout_optimization=True, guard=False)
    before = [floats(net(x)) for _ in range(2)]
    assert device.in_graphs["rsqrt"] == 1 and (before[0] == before[1]).all()
    change(net)
    after = [floats(net(x)) for _ in range(2)]
    assert device.in_graphs["rsqrt"] == 2
    amp.reset()
    expected = floats(net(x))
    assert error(after[1], expected) < 0.003 and error(before[1], expected) > 0.03


def test_a_weight_that_another_library_can_write_to_is_folded_at_each_call(device):
    net, x = small_net(), X.as_in_context(gpu())
    net.collect_params().reset_ctx(gpu())
    amp.init("float16", guard=False)
    net.hybridize()
    before = floats(net(x))
    alias = nd.from_dlpack(net[1].beta.data().to_dlpack_for_write())
    alias += 1
    alias.wait_to_read()
    assert error(floats(net(x)), before) > 0.03


def test_a_module_folds_once_for_each_change_of_the_weights(device):
    net = small_net()
    module = mx.mod.Module(net(mx.sym.var("data")), label_names=None, context=gpu())
    module.bind([("data", X.shape)], for_training=False)
    for count in (1, 2):
        net[1].beta.data()[:] += 1
        values = {name: param.data() for name, param in net.collect_params().items()}
        expected = floats(net(X))
        amp.init("float16", guard=False)
        module.set_params(values, values, allow_extra=True)
        for _ in range(2):
            module.forward(mx.io.DataBatch([X]))
            assert error(floats(module.get_outputs()[0]), expected) < 0.003
        assert device.in_graphs["rsqrt"] == count
        amp.reset()


@pytest.mark.parametrize("value", [float("inf"), -float("inf"), float("nan"), 7])
def test_rewritten_scalars_give_stocks_values(device, value):
    def function(F, x):
        clipped = F.clip(x, *sorted([0, value if value == value else 1]))
        return x + value, x - value, value - x, x * value, x / value, value / x, x**value, clipped

    net, x = Model(function), nd.array([[-21, -1, 0, 0.5, 21, np.inf]])
    expected = [floats(y) for y in net(x)]
    amp.init("float16")
    net.hybridize()
    for actual, values in zip(net(x.as_in_context(gpu())), expected, strict=True):
        np.testing.assert_array_equal(floats(actual), values)
    assert device.in_graphs["_npi_true_divide_scalar" if value == 7 else "_full"]
