"""Trains models of "Dive into Deep Learning" without gluon_mp, and prints their losses.

They are eager and in NumPy mode. Each has no dropout and one batch, so that two runs agree.
"""

import importlib
import json

import mxnet as mx
import numpy
from mxnet import autograd, gluon, init, np
from mxnet.gluon import nn, rnn

WORDS, WIDTH, BATCH, LENGTH, STEPS = 64, 128, 16, 16, 8
CPU = mx.cpu()
MODELS = {}


def model(function):
    """Registers a function of the `d2l` module that returns a step, which returns its loss."""
    MODELS[function.__name__] = function
    return function


def integers(low, high, *shape):
    return np.array(numpy.random.randint(low, high, shape), dtype="float32")


def trainer_of(net, rate=0.003):
    net.initialize(init.Xavier())
    return gluon.Trainer(net.collect_params(), "adam", {"learning_rate": rate})


def minimising(net, loss):
    trainer = trainer_of(net)

    def step():
        with autograd.record():
            value = loss().mean()
        value.backward()
        trainer.step(1)
        return float(value)

    return step


def weights(*shapes):
    arrays = [np.random.normal(0, 0.05, shape) for shape in shapes]
    for array in arrays:
        array.attach_grad()
    return arrays


@model
def mlp_from_scratch(d2l):
    params = weights((784, 1024), 1024, (1024, 10), 10)
    batches = [(np.random.normal(size=(512, 784)), integers(0, 10, 512))]

    def net(x):
        return d2l.linreg(np.maximum(d2l.linreg(x, *params[:2]), 0), *params[2:])

    def update(batch):
        d2l.sgd(params, 0.05, batch)

    return lambda: d2l.train_epoch_ch3(net, batches, gluon.loss.SoftmaxCELoss(), update)[0]


@model
def resnet(d2l):
    net, images = d2l.resnet18(10), np.random.normal(size=(BATCH, 1, 16, 16))
    batch, trainer = (images, integers(0, 10, BATCH)), trainer_of(net, 1e-4)
    entropy = gluon.loss.SoftmaxCELoss()
    return lambda: d2l.train_batch_ch13(net, *batch, entropy, trainer, [CPU])[0]


def language_modelling(d2l, net, update):
    words = integers(0, WORDS // 4, BATCH, LENGTH)
    arguments = [(words, words)], gluon.loss.SoftmaxCELoss(), update, CPU, True
    return lambda: d2l.train_epoch_ch8(net, *arguments)[0]


@model
def rnn_from_scratch(d2l, width=512):
    def forward(steps, state, params):
        (hidden,), scores = state, []
        for x in steps:
            hidden = np.tanh(np.dot(x, params[0]) + np.dot(hidden, params[1]))
            scores.append(np.dot(hidden, params[2]))
        return np.concatenate(scores), (hidden,)

    net = d2l.RNNModelScratch(
        WORDS,
        width,
        CPU,
        lambda *_: weights((WORDS, width), (width, width), (width, WORDS)),
        lambda batch, *_: (np.zeros((batch, width)),),
        forward,
    )
    return language_modelling(d2l, net, lambda batch_size: d2l.sgd(net.params, 0.3, batch_size))


@model
def lstm(d2l):
    net = d2l.RNNModel(rnn.LSTM(WIDTH), WORDS)
    return language_modelling(d2l, net, trainer_of(net).step)


@model
def transformer(d2l):
    encoder = d2l.TransformerEncoder(WORDS, WIDTH, 2 * WIDTH, 4, 2, dropout=0)
    head, net = nn.Dense(WORDS, flatten=False), nn.Sequential()
    net.add(encoder, head)
    words, lengths = integers(0, WORDS, BATCH, LENGTH), integers(1, LENGTH, BATCH)
    entropy = d2l.MaskedSoftmaxCELoss()
    return minimising(net, lambda: entropy(head(encoder(words, lengths)), words, lengths))


@model
def additive_attention(d2l):
    encoder, attention = d2l.Seq2SeqEncoder(WORDS, WIDTH, WIDTH, 2), d2l.AdditiveAttention(WIDTH, 0)
    head, net = nn.Dense(WORDS, flatten=False), nn.Sequential()
    net.add(encoder, attention, head)
    words, lengths = integers(0, WORDS // 4, BATCH, LENGTH), integers(1, LENGTH, BATCH)

    def loss():
        states = encoder(words)[0].swapaxes(0, 1)
        scores = head(attention(states, states, states, lengths) + states)
        return gluon.loss.SoftmaxCELoss()(scores, words)

    return minimising(net, loss)


@model
def bert(d2l):
    net = d2l.BERTModel(WORDS, WIDTH, 2 * WIDTH, 2, 2, dropout=0, max_len=LENGTH)
    words, lengths = integers(0, WORDS, BATCH, LENGTH), integers(4, LENGTH, BATCH)
    positions, hidden = integers(0, 4, BATCH, 3), integers(0, WORDS // 4, BATCH, 3)
    follows, entropy = integers(0, 2, BATCH), gluon.loss.SoftmaxCELoss()

    def loss():
        _, guesses, order = net(words, np.zeros(words.shape), lengths, positions)
        return entropy(guesses, hidden) + entropy(order, follows)

    return minimising(net, loss)


@model
def gan(d2l):
    generator, critic = nn.Sequential(), nn.Sequential()
    generator.add(nn.Conv2DTranspose(256, 4, activation="relu"), nn.Conv2DTranspose(3, 4, 2, 1))
    critic.add(nn.Conv2D(256, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2D(1, 4))
    photos, noise = (np.random.normal(1, 1, (BATCH, *size)) for size in ((3, 8, 8), (20, 1, 1)))
    shared = noise, critic, generator, gluon.loss.SigmoidBCELoss()
    trainers = trainer_of(critic), trainer_of(generator, 1e-4)

    def step():
        d2l.update_G(*shared, trainers[1])
        return d2l.update_D(photos, *shared, trainers[0])

    return step


if __name__ == "__main__":
    mx.npx.set_np()
    book, losses = importlib.import_module("d2l.mxnet"), {}
    for name, build in MODELS.items():
        mx.random.seed(0)
        numpy.random.seed(0)
        step = build(book)
        losses[name] = [float(step()) for _ in range(STEPS)]
    print(json.dumps(losses))
