"""Eager programs in NumPy mode, with the structure and sizes of "Dive into Deep Learning"'s."""

import math
from typing import Any

import mxnet as mx
import numpy
from mxnet import autograd, gluon, nd, np, npx
from mxnet.gluon import nn

from sides.awkward.training import Function, Step, chain, training


def _classifying(net: gluon.Block, batch: int) -> Step:
    x, labels = np.random.uniform(size=(batch, 1, 28, 28)), np.zeros(batch)
    entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    return training(net, lambda: entropy(net(x), labels), "sgd")


class BatchNorm(gluon.Block):
    """BatchNorm in training mode, written with array operators."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.gamma = self.params.get("gamma", shape=(1, *shape))
        self.beta = self.params.get("beta", shape=(1, *shape))
        self.running = [np.zeros((1, *shape)), np.ones((1, *shape))]

    def forward(self, x: Any) -> Any:
        axes = (0, *range(2, x.ndim))
        mean = x.mean(axis=axes, keepdims=True)
        variance = ((x - mean) ** 2).mean(axis=axes, keepdims=True)
        pairs = zip(self.running, (mean, variance), strict=True)
        self.running = [(0.9 * old + 0.1 * new).detach() for old, new in pairs]
        return self.gamma.data() * ((x - mean) / np.sqrt(variance + 1e-12)) + self.beta.data()


def lenet(normalises: bool) -> Step:
    npx.set_np()
    net = chain()
    for filters, padding in (6, 2), (16, 0):
        net.add(nn.Conv2D(filters, 5, padding=padding), *[BatchNorm(filters, 1, 1)] * normalises)
        net.add(nn.Activation("sigmoid"), nn.AvgPool2D())
    for units in 120, 84:
        net.add(nn.Dense(units), *[BatchNorm(units)] * normalises, nn.Activation("sigmoid"))
    return _classifying(chain(net, nn.Dense(10)), 256)


def mlp() -> Step:
    npx.set_np()
    return _classifying(chain(nn.Dense(256, "relu"), nn.Dense(10)), 256)


def deep_fm(fields: int = 34, batch: int = 2048) -> Step:
    """A factorization machine and a narrow network, on the same embeddings."""

    def chance(ids: Any, factors: Any, weights: Any, linear: Any, deep: Any) -> Any:
        x = factors(ids)
        pairs = (np.sum(x, axis=1) ** 2 - np.sum(x**2, axis=1)).sum(1, keepdims=True) / 2
        return npx.sigmoid(linear(weights(ids).sum(1)) + pairs + deep(x.reshape(batch, -1)))

    npx.set_np()
    deep = chain(*(chain(nn.Dense(n, "relu"), nn.Dropout(0.1)) for n in (30, 20, 10)), nn.Dense(1))
    net = Function(chance, nn.Embedding(20000, 10), nn.Embedding(20000, 1), nn.Dense(1), deep)
    ids = np.array(numpy.random.randint(20000, size=(batch, fields)))
    entropy, clicks = gluon.loss.SigmoidBCELoss(), np.zeros((batch, 1))
    return training(net, lambda: entropy(net(ids), clicks))


def mlp_from_scratch(is_numpy: bool) -> Step:
    """Three layers of width 1,024, whose weights are arrays with `attach_grad`."""
    if is_numpy:
        npx.set_np()
    space, relu = (np, npx.relu) if is_numpy else (nd, nd.relu)
    sizes = 256, 1024, 1024, 1024
    x, *weights = (space.random.normal(0, 0.03, (n, 1024)) for n in sizes)
    for weight in weights:
        weight.attach_grad()

    def step() -> None:
        with autograd.record():
            hidden = x
            for weight in weights:
                hidden = relu(space.dot(hidden, weight))
            loss = hidden.mean()
        loss.backward()
        for weight in weights:
            weight[:] = weight - 1e-3 * weight.grad
        nd.waitall()

    return step


class EncoderLayer(gluon.Block):
    """Masks the scores past each length, and keeps the attention weights for a later plot."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(0.1)
        self.projections = chain(*(nn.Dense(width, None, False, False) for _ in range(4)))
        self.norms = chain(nn.LayerNorm(), nn.LayerNorm())
        widen, narrow = nn.Dense(2 * width, "relu", flatten=False), nn.Dense(width, flatten=False)
        self.feed_forward = chain(widen, narrow)

    def forward(self, x: Any, memory: Any, lengths: Any) -> Any:
        F, mask = (npx, npx.sequence_mask) if npx.is_np_array() else (nd, nd.SequenceMask)
        (batch, length, width), heads = x.shape, self.heads

        def by_head(y: Any) -> Any:
            y = y.reshape((batch, y.shape[1], heads, -1)).transpose((0, 2, 1, 3))
            return y.reshape((-1, *y.shape[2:]))

        sources = zip(self.projections, (x, memory, memory), strict=False)
        queries, keys, values = (by_head(layer(y)) for layer, y in sources)
        scores = F.batch_dot(queries, keys, transpose_b=True) / math.sqrt(width // heads)
        rows = scores.reshape((-1, scores.shape[-1]))
        rows = mask(rows, lengths.repeat(heads * length), True, value=-1e6, axis=1)
        self.attention_weights = F.softmax(rows).reshape(scores.shape)
        y = F.batch_dot(self.dropout(self.attention_weights), values)
        y = y.reshape((batch, heads, length, -1)).transpose((0, 2, 1, 3)).reshape(x.shape)
        x = self.norms[0](x + self.dropout(self.projections[3](y)))
        return self.norms[1](x + self.dropout(self.feed_forward(x)))


def transformer(is_numpy: bool, width: int = 256, length: int = 32, batch: int = 32) -> Step:
    def scores(words: Any, embedding: Any, first: Any, second: Any, head: Any) -> Any:
        x = embedding(words) * math.sqrt(width)
        x = first(x, x, lengths)
        return head(second(x, x, lengths))

    if is_numpy:
        npx.set_np()
    array = np.array if is_numpy else nd.array
    words = array(numpy.random.randint(200, size=(batch, length)))
    lengths = array(numpy.random.randint(1, length, size=batch))
    layers = EncoderLayer(width), EncoderLayer(width), nn.Dense(200, flatten=False)
    net = Function(scores, nn.Embedding(200, width), *layers)
    entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    return training(net, lambda: entropy(net(words), words))


def decoding(width: int = 32) -> Step:
    """Writes ten words, one at a time. Each layer attends to its own earlier inputs."""
    histories: dict[Any, Any] = {}

    def next_word(word: Any, embedding: Any, head: Any, *layers: Any) -> Any:
        x = embedding(word) * math.sqrt(width)
        for layer in layers:
            histories[layer] = np.concatenate([histories[layer], x], 1) if layer in histories else x
            x = layer(x, histories[layer], np.array([histories[layer].shape[1]]))
        return head(x).argmax(axis=2)

    npx.set_np()
    layers = [EncoderLayer(width) for _ in range(4)]
    net = Function(next_word, nn.Embedding(200, width), nn.Dense(200, flatten=False), *layers)
    net.initialize(mx.init.Xavier())

    def step() -> None:
        histories.clear()
        word = np.zeros((1, 1))
        for _ in range(10):
            word = net(word)
            word.item()

    return step
