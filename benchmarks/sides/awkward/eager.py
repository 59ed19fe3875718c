"""Eager programs on `nd` arrays."""

import importlib
import itertools
from typing import Any

import numpy as np
from mxnet import gluon, nd
from mxnet.gluon import nn

from sides.awkward.training import Function, Step, training


def actor_critic() -> Step:
    """An episode of 20 moves of a policy that is too small for 16 bits."""

    def policy(x: Any, body: Any, actor: Any, critic: Any) -> Any:
        hidden = body(x)
        return nd.softmax(actor(hidden)), critic(hidden)

    net = Function(policy, nn.Dense(16, "relu"), nn.Dense(2), nn.Dense(1))
    distance, states = gluon.loss.L1Loss(), np.random.normal(size=(20, 1, 4))

    def episode() -> Any:
        terms = []
        for state in states:
            chances, value = net(nd.array(state))
            move, log_chance = nd.sample_multinomial(chances, get_prob=True)
            reward = float(move.asnumpy()[0]) - value.asnumpy()[0, 0]
            terms += [distance(value, nd.array([reward])), log_chance * -reward]
        return sum(terms)

    return training(net, episode)


def fade_in(changes: bool) -> Step:
    """Residual blocks whose branches are scaled by a Python number."""
    factors = itertools.count(0.1, 1e-4 * changes)

    def blocks(x: Any, *layers: Any) -> Any:
        factor = next(factors)
        for layer in layers:
            x = nd.relu(x + factor * layer(x))
        return x

    net = Function(blocks, *(nn.Conv2D(64, 3, padding=1) for _ in range(6)))
    x = nd.random.normal(shape=(8, 64, 16, 16))
    return training(net, lambda: net(x).mean())


def explicit_reshapes() -> Step:
    """Sequences of 40 lengths, which the model reshapes by their sizes."""

    def blocks(x: Any, *layers: Any) -> Any:
        batch, length, width = x.shape
        for layer in layers:
            rows = layer(x.reshape((batch * length, width)))
            x = x + nd.relu(rows.reshape((batch, length, width)))
        return x

    net = Function(blocks, *(nn.Dense(512) for _ in range(4)))
    inputs = [nd.random.normal(shape=(8, length, 512)) for length in range(10, 50)]
    batches = itertools.cycle(inputs)
    step = training(net, lambda: net(next(batches)).mean())
    return lambda: [step() for _ in inputs]


def bidirectional_gru() -> Step:
    net, x = gluon.rnn.GRU(256, bidirectional=True), nd.random.normal(shape=(50, 16, 256))
    return training(net, lambda: net(x).mean())


def gpvar_prediction() -> Step:
    """Samples a day of eight series with GluonTS, which must be installed."""
    gluonts, hours = importlib.import_module("gluonts.mx"), np.arange(300)
    target = 5 + np.sin(hours / 4) + np.random.normal(0, 0.1, (8, len(hours)))
    entries = [{"start": "2020-01-01", "target": target}]
    series = importlib.import_module("gluonts.dataset.common").ListDataset(entries, "H", False)
    trainer = gluonts.Trainer(epochs=1, num_batches_per_epoch=1)
    estimator = gluonts.GPVAREstimator("H", 24, target_dim=8, trainer=trainer, batch_size=4)
    predictor = estimator.train(series)
    return lambda: list(predictor.predict(series))
