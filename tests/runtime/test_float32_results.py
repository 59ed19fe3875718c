"""A float32 result is computed as float32 would, in eager, hybridized and Module code."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native import loader
from tests.support import Model, error, exact, floats, initialize, planned, sequence


def run_block(net, inputs, is_hybridized, backward):
    net.hybridize(is_hybridized)
    trained = {name: p for name, p in net.collect_params().items() if p.grad_req != "null"}
    with autograd.record():
        y = net(*inputs)
    if trained and backward:
        y.backward(exact(y.shape, 9))
    return floats(y), {name: floats(p.grad()) for name, p in trained.items()}


def run_module(symbol, net, inputs, backward):
    params, names = net.collect_params(), [f"data{i}" for i in range(len(inputs))]
    frozen = [
        name
        for name in symbol.list_arguments()
        if name in params and params[name].grad_req == "null"
    ]
    module = mx.mod.Module(symbol, names, None, fixed_param_names=frozen)
    module.bind([(name, x.shape) for name, x in zip(names, inputs, strict=True)])
    values = {name: p.data() for name, p in params.items()}
    module.set_params(values, values, allow_extra=True)
    module.forward(mx.io.DataBatch(inputs), is_train=True)
    (y,) = module.get_outputs()
    if backward:
        module.backward([exact(y.shape, 9)])
    gradients = module._exec_group.execs[0].grad_dict
    return floats(y), {name: floats(g) for name, g in gradients.items() if g is not None}


@pytest.fixture(params=["eager", "hybridized", "Module"])
def both(request):
    """Returns a model's output and gradients under AMP, and then in stock float32."""

    def run(net, *inputs, backward=False):
        symbol = net(*(mx.sym.var(f"data{i}") for i in range(len(inputs))))
        expected = run_block(net, inputs, False, backward)
        amp.init("bfloat16", layout_optimization=True)
        if request.param == "Module":
            return run_module(symbol, net, list(inputs), backward), expected
        return run_block(net, inputs, request.param == "hybridized", backward), expected

    return run


def ones_filter(channels, kind=nn.Conv2D, grad_req="null"):
    layer = kind(channels, 3, padding=1, in_channels=channels, use_bias=False)
    layer.initialize(mx.init.One())
    layer.weight.grad_req = grad_req
    return layer


def mask_with_holes(channels):
    mask = np.random.default_rng(0).random((1, channels, 32, 32)) < 0.7
    mask[:, :, 5:14, 6:19] = mask[:, :, 21:26, 2:9] = False
    return nd.array(mask)


def test_a_partial_convolution_divides_only_where_its_window_holds_a_pixel(both):
    def forward(F, x, mask, layer, counter):
        count = counter(mask)
        is_empty = count == 0
        return F.where(is_empty, F.zeros_like(count), layer(x * mask) / (count + is_empty))

    layer, x = nn.Conv2D(64, 3, padding=1), exact((1, 64, 32, 32))
    initialize(layer, x)
    (actual, _), (expected, _) = both(
        Model(forward, layer, ones_filter(64)), x, mask_with_holes(64)
    )
    assert (expected == 0).any() and np.array_equal(actual == 0, expected == 0)
    assert error(actual, expected) < 2**-8


@pytest.mark.parametrize("kind", [nn.Conv2D, nn.Conv2DTranspose])
@pytest.mark.parametrize("reader", [lambda F, y: y, lambda F, y: F.sqrt(y), lambda F, y: y > 0])
def test_a_trained_convolution_s_sum_of_zeros_is_zero(kind, reader, both):
    def forward(F, x, layer):
        return reader(F, layer(x))

    net = Model(forward, ones_filter(64, kind, "write"))
    (actual, _), (expected, _) = both(net, mask_with_holes(64))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_the_windows_that_hold_it(bad, both):
    net = sequence(ones_filter(64, grad_req="write"), nn.Conv2D(1, 1, in_channels=64))
    net[1].initialize(mx.init.One())
    x = mask_with_holes(64)
    x[0, 3, 15, 17] = x[0, 60, 0, 31] = x[0, 9, 20, 20] = bad
    (actual, _), (expected, _) = both(net, x)
    np.testing.assert_allclose(actual, expected, rtol=2**-8, atol=0.1)


def test_a_nan_stays_in_its_group(both):
    net, x = nn.Conv2D(8, 3, groups=4), exact((1, 8, 6, 6))
    initialize(net, x)
    x[0, 0] = np.nan
    (actual, _), (expected, _) = both(net, x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


RANKINGS = {
    "max": lambda F, h: F.max(h, axis=2),
    "min": lambda F, h: F.min(-h, axis=2),
    "topk": lambda F, h: F.topk(h, axis=2, k=3, ret_typ="value"),
}


@pytest.mark.parametrize("ranking", RANKINGS)
def test_rounding_makes_no_ties_for_a_maximum_over_points(ranking, both):
    def forward(F, points, features, head):
        return head(RANKINGS[ranking](F, features(points)))

    features = sequence(nn.Conv2D(32, 1, use_bias=False), nn.BatchNorm(), nn.Activation("relu"))
    points = nd.array(np.random.default_rng(0).integers(-255, 256, (4, 3, 2048, 1)) / 256)
    net = initialize(Model(forward, features, nn.Dense(8)), points)
    (_, actual), (_, expected) = both(net, points, backward=True)
    for name, gradient in expected.items():
        assert error(actual[name], gradient) < 0.02, name


def test_the_largest_of_close_values_is_found_after_a_batch_norm(both):
    def forward(F, x, layer, norm, head):
        return head(F.argmax(norm(layer(x)), axis=2))

    layer, x = nn.Conv1D(1, 1, use_bias=False, in_channels=2), nd.zeros((1, 2, 16))
    x[0, 0, 8:], x[0, 1] = 64, nd.arange(16) / 1024
    net = Model(forward, layer, nn.BatchNorm(), nn.Dense(1, use_bias=False))
    net.initialize(mx.init.Constant(1))
    (actual, _), (expected, _) = both(net, x)
    assert actual == expected == 15


def through_a_layer(function):
    """`function` of a native layer's float32 result, which equals the input."""
    layer = nn.Conv2D(1, 1, in_channels=1, use_bias=False)
    layer.initialize(mx.init.One())
    return Model(lambda F, x, layer: function(F, layer(x)), layer)


EXACT_IN_FLOAT32 = {
    "weeks": lambda F, days: F.ceil(days / 7),
    "quotients": lambda F, x: x / 49,
    "a tiny divisor": lambda F, x: (x * 1e-30) / 2e-38,
    "by the root of a width": lambda F, x: F.contrib.div_sqrt_dim(x),
    "the sign of zero": lambda F, x: 1 / -x + 1 / (x * -2),
    "a masked gate": lambda F, x: F.sigmoid(x - 1e9) > 0,
    "an average": lambda F, x: F.Pooling(x, kernel=(7, 7), pool_type="avg"),
    "a mean": lambda F, x: F.mean(x, axis=(2, 3)),
}


@pytest.mark.parametrize("case", EXACT_IN_FLOAT32)
def test_arithmetic_after_a_layer_gives_float32_s_bits(case, both):
    x = nd.arange(14 * 14).reshape((1, 1, 14, 14))
    (actual, _), (expected, _) = both(through_a_layer(EXACT_IN_FLOAT32[case]), x)
    np.testing.assert_array_equal(actual, expected)


class SSIM(gluon.loss.Loss):
    def __init__(self, tiles_its_window):
        super().__init__(None, 0)
        line = np.exp(-((np.arange(11) - 5) ** 2) / 4.5)
        window = np.outer(line, line)[None, None] / line.sum() ** 2
        self.tiles_its_window = tiles_its_window
        window = nd.array(window if tiles_its_window else window.repeat(3, 0))
        init = mx.init.Constant(window)
        self.window = self.params.get("window", shape=window.shape, init=init, grad_req="null")

    def hybrid_forward(self, F, x, y, window):
        window = F.tile(window, (3, 1, 1, 1)) if self.tiles_its_window else window

        def blur(image):
            return F.Convolution(
                image, window, kernel=(11, 11), num_filter=3, num_group=3, no_bias=True
            )

        mx_, my = blur(x), blur(y)
        vx, vy, cov = blur(x * x) - mx_ * mx_, blur(y * y) - my * my, blur(x * y) - mx_ * my
        means = (2 * mx_ * my + 1e-4) / (mx_ * mx_ + my * my + 1e-4)
        return 1 - F.mean(means * (2 * cov + 9e-4) / (vx + vy + 9e-4), axis=0, exclude=True)


@pytest.mark.parametrize("tiles_its_window", [False, True])
@pytest.mark.parametrize("after_a_layer", [False, True])
def test_a_loss_s_fixed_window_is_no_layer(tiles_its_window, after_a_layer, both):
    loss, layer = SSIM(tiles_its_window), nn.Conv2D(3, 1, in_channels=3)
    loss.initialize(), layer.initialize()
    layer.weight.set_data(nd.eye(3).reshape((3, 3, 1, 1)))
    layer.bias.set_data(nd.full(3, 0.8))
    x, y = (exact((2, 3, 24, 24), seed, 0.01) for seed in (0, 1))
    if after_a_layer:
        net = Model(lambda F, x, y, layer, loss: loss(layer(x), y), layer, loss)
    (actual, gradients), (expected, right) = both(
        *(net, x) if after_a_layer else (loss, x + 0.8), y + 0.8, backward=True
    )
    np.testing.assert_allclose(actual, expected, rtol=2e-3)
    for name in (name for name in right if name.endswith("weight")):
        assert error(gradients[name], right[name]) < 0.02


@pytest.mark.skipif(bool(loader.absence()), reason="no native core")
def test_a_frozen_backbone_stays_in_16_bits_and_keeps_winograd():
    def unit():
        return nn.Conv2D(64, 3, padding=1), nn.BatchNorm(), nn.Activation("relu")

    net, x = sequence(*unit(), *unit(), *unit()), exact((2, 64, 16, 16))
    initialize(net, x).collect_params().setattr("grad_req", "null")
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize()
    net(x)
    products = [node for node in planned(net) if node.op.lower() == "convolution"]
    assert [(node.inputs[0].dtype, node.attr("exact")) for node in products] == [
        ("bfloat16", 0)
    ] * 3


def test_a_relu_on_a_float32_sum_of_zero_passes_no_gradient():
    # The second layer undoes the first, so that the ReLU gets zeros, and a mean makes both float32.
    first, second = nn.Conv2D(32, 3, padding=1), nn.Conv2D(32, 1, use_bias=False)
    last = nn.Conv2D(32, 1, use_bias=False)

    def forward(F, x, *layers):
        h = first(x)
        return last(F.mean(F.relu(second(h) + h), axis=(2, 3), keepdims=True))

    net, x = Model(forward, first, second, last), nd.round(exact((2, 32, 8, 8)))
    initialize(net, x)
    first.weight.set_data(nd.round(exact((32, 32, 3, 3), 1, 0.3)))
    first.bias.set_data(nd.full(32, 0.5))
    second.weight.set_data(-nd.eye(32).reshape(32, 32, 1, 1))
    amp.init("bfloat16", guard=False)
    y, gradients = run_block(net, [x], True, True)
    assert not y.any() and not any(gradient.any() for gradient in gradients.values())


def test_a_float32_layer_with_a_frozen_weight_trains_its_bias():
    net, x = nn.Dense(3, in_units=4), exact((5, 4))
    net.initialize()
    net.weight.grad_req = "null"
    amp.init("bfloat16")
    amp.keep_fp32(net)
    net.hybridize()
    with autograd.record():
        y = net(x)
    y.backward()
    np.testing.assert_array_equal(floats(net.bias.grad()), [5] * 3)


@pytest.mark.skipif(bool(loader.absence()), reason="no native core")
def test_a_float32_max_pooling_has_its_gradient_outside_training_mode():
    net, x = nn.MaxPool2D(2), nd.array(np.random.default_rng(0).random((2, 16, 4, 4)))
    amp.init("bfloat16")
    net.hybridize()
    x.attach_grad()
    with autograd.record(train_mode=False):
        y = net(x)
    y.backward(train_mode=False)
    np.testing.assert_array_equal(floats(x.grad), floats(x) == floats(y).repeat(2, 2).repeat(2, 3))
