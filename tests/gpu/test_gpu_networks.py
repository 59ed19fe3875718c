"""Channels-last networks on the simulated device, against stock float32, each gradient alone.

Rounding to float16 flips some ReLUs, which moves a deep network's gradients by about a tenth, and
that could hide a wrong rewrite. So each graph also runs without rounding, under a tight limit.
"""

import os
from random import Random

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from gluon_mp import amp
from gluon_mp._native.cudnn.library import OPERATOR, register
from gluon_mp_examples.segmentation import segmenters
from gluon_mp_examples.segmentation.flags import parse_train_args
from tests.gpu.simulated import gpu
from tests.support import Model, error, exact, floats, initialize, sequence, step

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(not register(), reason="the cuDNN operator is not compiled"),
]
#: GLUON_MP_ALL_FAMILIES=1 tests FCN on ResNet-50, every mode, and more generated networks.
ALL = bool(os.getenv("GLUON_MP_ALL_FAMILIES"))
#: The largest relative error of any gradient, with and without rounding. Float32's own rounding
#: flips a ReLU now and then too.
LIMITS = {True: 0.3, False: 0.03}
#: "frozen" trains with `use_global_stats=True`, and "inference" records outside training mode.
MODES = "training", "inference", "frozen"


def errors_of(actual, expected):
    """The relative error of each output, gradient and running statistic."""
    assert actual.keys() == expected.keys()
    sizes = {name: np.linalg.norm(values) for name, values in expected.items()}
    for name in (name for name in sizes if name.endswith(("bias", "beta"))):
        # Batch statistics cancel a shift before them, so its gradient is zero but for noise.
        factor = name.replace("bias", "weight").replace("beta", "gamma")
        factor = sizes.get(factor, sizes["input 0"])
        sizes[name] = factor if sizes[name] < factor / 1000 else sizes[name]
    return {k: np.linalg.norm(actual[k] - expected[k]) / (size or 1) for k, size in sizes.items()}


def too_far(actual, expected, limit):
    return {name: x for name, x in errors_of(actual, expected).items() if not x < limit}


def set_frozen(net, is_frozen):
    def freeze(block):
        if isinstance(block, nn.BatchNorm):
            block._kwargs["use_global_stats"] = is_frozen

    net.apply(freeze)


def in_float32(net, x, mode):
    """Stock's gradients are faulty outside training mode, so this freezes the statistics."""
    set_frozen(net, mode != "training")
    expected = step(net, [x])
    set_frozen(net, mode == "frozen")
    return expected


def move_to_gpu(net, hybrid=True):
    amp.init("float16", layout_optimization=True, guard=False)
    net.collect_params().reset_ctx(gpu())
    net.hybridize(hybrid)


def resnet_50():
    return vision.resnet50_v1(classes=10), (4, 3, 64, 64)


def fcn():
    flags = f"--model fcn --backbone resnet{50 if ALL else 18} --aux --crop-size 24 --base-size 24"
    net = segmenters.build(parse_train_args(flags.split()), 5, [mx.cpu()])
    net.apply(lambda block: isinstance(block, nn.Dropout) and setattr(block, "_rate", 0))
    return net, (2, 3, 24, 24)


def with_tame_weights(net, x):
    """Small gammas on the residual branches keep a random network from amplifying its noise."""
    net.initialize(mx.init.MSRAPrelu("in"), force_reinit=True)
    net(x)
    random = np.random.default_rng(0)
    for name, param in net.collect_params(".*(gamma|beta|mean|var)").items():
        low, high = (0.5, 1) if name.endswith(("gamma", "var")) else (-0.2, 0.2)
        param.set_data(nd.array(random.uniform(low, high, param.shape)))

    def damp(block):
        if hasattr(block, "downsample"):  # only residual blocks have this attribute
            last = block.body[-1] if hasattr(block, "body") else getattr(block, "bn3", block.bn2)
            last.gamma.data()[:] /= 8

    return net.apply(damp)


@pytest.mark.parametrize("mode", MODES if ALL else MODES[:2])
@pytest.mark.parametrize("build", [resnet_50, fcn])
def test_each_gradient_of_a_channels_last_network_is_float32s(device, build, mode):
    net, shape = build()
    x = exact(shape)
    expected = in_float32(with_tame_weights(net, x), x, mode)
    move_to_gpu(net)
    for device.rounds, limit in LIMITS.items():
        with gpu():
            actual = step(net, [x.as_in_context(gpu())], mode != "inference")
        assert not too_far(actual, expected, limit)
        assert error(actual["output 0"], expected["output 0"]) < limit / 30
    assert bool(device.in_graphs[OPERATOR]) == (mode == "training")
    assert not device.in_graphs["BatchNorm"]
    # The check would notice each gradient that is a tenth too small, unless it is zero anyway.
    missed = (
        actual.keys() - too_far({k: v * 0.9 for k, v in actual.items()}, expected, limit).keys()
    )
    assert all(mode == "training" and name.endswith("bias") for name in missed)


class RandomNetwork:
    """Draws convolutions, BatchNorms, additions and ReLUs, which the rewrites look for."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.channels = self.random.choice([4, 8, 8, 6])
        parts = [self.part(depth=2) for _ in range(self.random.randint(2, 4))]
        self.net = sequence(nn.Conv2D(self.channels, 3), *parts, nn.Conv2D(4, 1), nn.Dense(3))

    def convolution(self):
        layer = self.random.choice([nn.Conv2D] * 4 + [nn.Conv2DTranspose])
        kernel, groups = self.random.choice([1, 3]), self.random.choice([1, 1, 2, self.channels])
        options = {"groups": groups, "use_bias": self.random.random() < 0.5}
        return layer(self.channels, kernel, 1, kernel // 2, in_channels=self.channels, **options)

    def norm(self):
        scale, center = (self.random.random() < 0.8 for _ in range(2))
        momentum, epsilon = self.random.choice([(0.9, 0.01), (0.5, 0.25)])
        return nn.BatchNorm(1, momentum, epsilon, center, scale)

    def part(self, depth):
        layers = {"c": self.convolution, "n": self.norm, "r": lambda: nn.Activation("relu")}
        chain = self.random.choice(["cnr", "cnr", "cn", "cn", "nrc", "crn", "n", "cnn"])
        if not depth or self.random.random() < 0.4:
            return sequence(*(layers[letter]() for letter in chain))
        joins = [
            lambda F, x, a: F.relu(x + a(x)),
            lambda F, x, a: F.relu(F.broadcast_add(a(x), x)),
            lambda F, x, a: F.relu(x - a(x)),
            lambda F, x, a: F.relu(h := a(x)) + h,
            lambda F, x, a: F.relu(h := a(x) + x) * F.tanh(h),
            lambda F, x, a: F.relu(F.broadcast_add(a(x), F.mean(x, axis=(2, 3), keepdims=True))),
            lambda F, x, a, b: F.relu(a(x) + b(x)),
            lambda F, x, a, b: F.relu(a(F.BlockGrad(x)) + b(x)),
            lambda F, x, a, b: F.slice_axis(F.concat(a(x), b(x)), axis=1, begin=2, end=2 + width),
        ]
        join, width = self.random.choice(joins), self.channels
        return Model(join, *(self.part(depth - 1) for _ in range(join.__code__.co_argcount - 2)))


@pytest.mark.parametrize("seed", range(150 if ALL else 9))
def test_a_generated_network_is_rewritten_exactly(device, seed):
    drawn, x = RandomNetwork(seed), exact((3, 4, 6, 7))
    net, mode = initialize(drawn.net, x), MODES[seed % 3]
    for layer in net[: drawn.random.choice([0, 0, 2])]:
        layer.collect_params().setattr("grad_req", "null")
    prediction, expected = floats(net(x)), in_float32(net, x, mode)
    move_to_gpu(net, hybrid=drawn.random.random() < 0.7)
    device.rounds = False
    with gpu():
        x = x.as_in_context(gpu())
        assert error(floats(net(x)), prediction) < 1e-4
        assert not too_far(step(net, [x], mode != "inference"), expected, 1e-3)
    assert device.in_graphs["amp_cast"]
