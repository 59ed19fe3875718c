"""In training, the convolutions on both sides of a BatchNorm do part of its work."""

import ml_dtypes
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

from gluon_mp import amp
from tests.support import (
    Model,
    assert_close,
    exact,
    floats,
    half,
    initialize,
    step,
    under_amp,
)


def pointwise(channels, stride=1, **options):
    return nn.Conv2D(channels, 1, stride, use_bias=False, **options)


def depthwise(channels, kernel=3, stride=1, **options):
    return nn.Conv2D(
        channels, kernel, stride, kernel // 2, groups=channels, use_bias=False, **options
    )


#: The layer before the BatchNorm, the layer after it, and the input's shape.
CASES = {
    "1x1, depthwise": (lambda: (pointwise(72), depthwise(72)), (3, 16, 23, 19)),
    "1x1, strided depthwise": (lambda: (pointwise(43), depthwise(43, 3, 2)), (2, 24, 41, 30)),
    "1x1, 5x5 strided depthwise": (lambda: (pointwise(64), depthwise(64, 5, 2)), (2, 24, 14, 15)),
    "1x1, depthwise that skips": (lambda: (pointwise(32), depthwise(32, 1, 2)), (2, 24, 12, 12)),
    "depthwise, 1x1": (lambda: (depthwise(300), pointwise(40)), (3, 300, 14, 15)),
    "strided depthwise, 1x1": (lambda: (depthwise(37, 3, 2), pointwise(530)), (2, 37, 30, 21)),
    "long rows": (lambda: (depthwise(32), depthwise(32)), (1, 32, 3, 2100)),
    "a long sum, strided 1x1": (lambda: (pointwise(64), pointwise(48, 2)), (2, 2048, 5, 5)),
    "grouped": (lambda: (pointwise(96, groups=2), pointwise(64, groups=2)), (2, 64, 9, 9)),
    "narrow groups": (lambda: (pointwise(16, groups=4), pointwise(16, groups=4)), (2, 16, 9, 9)),
    "direct 3x3, winograd": (
        lambda: (nn.Conv2D(48, 3, 2, use_bias=False), nn.Conv2D(48, 3, padding=1)),
        (2, 32, 33, 33),
    ),
    "1x1, padded 1x1": (lambda: (pointwise(40), pointwise(40, padding=1)), (2, 32, 9, 9)),
    "transposed": (
        lambda: (nn.Conv2DTranspose(32, 3, use_bias=False), nn.Conv2DTranspose(32, 2, 2)),
        (2, 32, 7, 7),
    ),
}
ACTIVATIONS = {
    "none": lambda F, x: x,
    "relu": lambda F, x: F.relu(x),
    "clip": lambda F, x: F.clip(x, 0, 1),
}


def block(before, after, activation, dtype):
    def forward(F, x, before, norm, after):
        # The outer operators keep the transposes at the edges from being folded into the layers.
        x = before(F.relu(half(F, x)))
        if F is nd:  # the reference rounds here too, or its ReLU would cut at other pixels
            narrow = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
            x = x + nd.array(floats(x).astype(narrow).astype("float32") - floats(x))
        return F.negative(half(F, after(ACTIVATIONS[activation](F, norm(x)))))

    return Model(forward, before, nn.BatchNorm(), after)


def compare(net, shape, dtype):
    inputs = [exact(shape)]
    expected = step(initialize(net, *inputs), inputs)
    assert_close(under_amp(net, inputs, dtype), expected, dtype)


@pytest.mark.parametrize("case", CASES)
def test_matches_fp32(case, dtype):
    make, shape = CASES[case]
    compare(block(*make(), "clip", dtype), shape, dtype)


@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("case", ["1x1, strided depthwise", "depthwise, 1x1"])
def test_other_activations_match_fp32(case, activation, dtype):
    make, shape = CASES[case]
    compare(block(*make(), activation, dtype), shape, dtype)


@pytest.mark.parametrize("frozen", range(3))
def test_a_frozen_layer_changes_no_other_gradient(frozen, dtype):
    net = block(pointwise(40), depthwise(40), "relu", dtype)
    net.layers[frozen].collect_params().setattr("grad_req", "null")
    compare(net, (2, 16, 9, 9), dtype)


def test_a_second_reader_sees_the_normalized_values(dtype):
    def forward(F, x, before, norm, after):
        y = norm(before(F.relu(half(F, x))))
        return half(F, after(y)), y

    compare(Model(forward, pointwise(40), nn.BatchNorm(), depthwise(40)), (2, 16, 9, 9), dtype)


def test_a_retained_graph_gives_the_same_gradients_twice(dtype):
    net, x = block(pointwise(40), depthwise(40), "relu", dtype), exact((2, 16, 9, 9))
    params = [p for p in initialize(net, x).collect_params().values() if p.grad_req != "null"]
    amp.init(dtype, layout_optimization=True)
    net.hybridize()
    with autograd.record():
        y = net(x)
    found = []
    for seed in (1, 2, 1):
        y.backward(exact(y.shape, seed), retain_graph=True)
        found.append(np.concatenate([floats(p.grad()).ravel() for p in params]))
    assert np.array_equal(found[0], found[2]) and not np.array_equal(found[0], found[1])


def test_the_variance_is_accurate_beside_a_large_mean():
    conv, norm = depthwise(32, 1), nn.BatchNorm(momentum=0)
    net = Model(lambda F, x, conv, norm: norm(conv(F.relu(half(F, x)))), conv, norm)
    x = nd.round(exact((4, 32, 40, 40))) + 2000
    initialize(net, x)
    conv.weight.set_data(nd.ones(conv.weight.shape))
    amp.init("float16", layout_optimization=True, guard=False)
    net.hybridize()
    with autograd.record():
        y = net(x)
    y.backward(nd.zeros(y.shape))
    expected = x.asnumpy().astype("float64").var(axis=(0, 2, 3))
    np.testing.assert_allclose(floats(norm.running_var.data()), expected, rtol=1e-4)
