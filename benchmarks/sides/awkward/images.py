"""Eager programs that make images. Their first and last layers are narrow."""

from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from sides.awkward.training import Function, Step, chain, training


class SpectralConvolution(gluon.Block):
    """A 4x4 convolution whose weight is divided by its norm, from one power iteration a call."""

    def __init__(self, filters: int, channels: int, stride: int) -> None:
        super().__init__()
        self.weight = self.params.get("weight", shape=(filters, channels, 4, 4))
        self.left = self.params.get("left", shape=(1, filters), grad_req="null")
        self.window = {"kernel": (4, 4), "stride": (stride,) * 2, "pad": (stride - 1,) * 2}

    def forward(self, x: Any) -> Any:
        weight = self.weight.data()
        matrix = weight.flatten()
        right = nd.L2Normalization(nd.dot(self.left.data(), matrix))
        left = nd.L2Normalization(nd.dot(right, matrix.T))
        weight = weight / nd.sum(nd.dot(left, matrix) * right)
        with autograd.pause():
            self.left.set_data(left)
        return nd.Convolution(x, weight, num_filter=len(weight), no_bias=True, **self.window)


def gan(is_spectral: bool, batch: int = 8) -> Step:
    """Radford's DCGAN on 64x64 images: one step of the critic, and one of the generator."""
    generator, critic = chain(), chain()
    for i, filters in enumerate((512, 256, 128, 64, 3)):
        generator.add(nn.Conv2DTranspose(filters, 4, 2 if i else 1, min(i, 1), use_bias=False))
        generator.add(*[nn.BatchNorm()] * (i < 4), nn.Activation("relu" if i < 4 else "tanh"))
    widths = 3, 64, 128, 256, 512, 1
    for i, filters in enumerate(widths[1:]):
        stride = 2 if i < 4 else 1
        if is_spectral:
            critic.add(SpectralConvolution(filters, widths[i], stride))
        else:
            critic.add(nn.Conv2D(filters, 4, stride, stride - 1, use_bias=False))
            critic.add(*[nn.BatchNorm()] * (0 < i < 4))
        critic.add(*[nn.LeakyReLU(0.2)] * (i < 4))
    noise, photos = (nd.random.normal(shape=(batch, *size)) for size in ((100, 1, 1), (3, 64, 64)))
    entropy, real = gluon.loss.SigmoidBCELoss(), nd.ones(batch)

    def critics_loss() -> Any:
        return entropy(critic(photos), real) + entropy(critic(generator(noise).detach()), 1 - real)

    steps = [training(critic, critics_loss)]
    steps.append(training(generator, lambda: entropy(critic(generator(noise)), real)))
    return lambda: [step() for step in steps]


def style_network() -> Step:
    """Johnson's image transformation network, with reflection padding and InstanceNorm."""

    def convolution(filters: int, size: int, stride: int = 1) -> gluon.Block:
        padding = nn.ReflectionPad2D(size // 2)
        return chain(padding, nn.Conv2D(filters, size, stride), nn.InstanceNorm(scale=True))

    def residual(x: Any, first: Any, second: Any) -> Any:
        return x + second(nd.relu(first(x)))

    def enlarged(x: Any, layer: Any) -> Any:
        return nd.relu(layer(nd.UpSampling(x, scale=2, sample_type="nearest")))

    net = chain()
    for filters, size, stride in (32, 9, 1), (64, 3, 2), (128, 3, 2):
        net.add(convolution(filters, size, stride), nn.Activation("relu"))
    net.add(*(Function(residual, convolution(128, 3), convolution(128, 3)) for _ in range(5)))
    net.add(*(Function(enlarged, convolution(filters, 3)) for filters in (64, 32)))
    net.add(nn.ReflectionPad2D(4), nn.Conv2D(3, 9))
    x = nd.random.uniform(shape=(2, 3, 64, 64))
    return training(net, lambda: nd.square(net(x) - x).mean())


def after_a_large_request() -> Step:
    """Serves one image of 1400x1400. Each step then serves one of 64x64."""
    net = nn.HybridSequential()
    net.add(*(nn.Conv2D(filters, 3, padding=1, activation="relu") for filters in (64, 64, 3)))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    net(nd.random.uniform(shape=(1, 3, 1400, 1400))).wait_to_read()
    x = nd.random.uniform(shape=(1, 3, 64, 64))
    return lambda: net(x).asnumpy()
