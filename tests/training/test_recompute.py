"""`gluon_mp.recompute` changes the memory that a step holds, and no bit of its results."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from gluon_mp._inspect.memory import measure_memory
from gluon_mp._native import loader
from tests.support import Model, exact, floats, sequence

pytestmark = pytest.mark.skipif(bool(loader.absence()), reason="no native core")


def residual(*layers):
    return Model(lambda F, x, body: F.relu(x + body(x)), sequence(*layers))


def convolutional(depth=6):
    def unit():
        return nn.Conv2D(32, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), nn.Dropout(0.2)

    stem = nn.Conv2D(32, 3, padding=1), nn.MaxPool2D(3, 1, 1)
    body = (residual(*unit(), nn.Conv2D(32, 1), nn.BatchNorm()) for _ in range(depth))
    return sequence(*stem, *body, nn.GlobalAvgPool2D(), nn.Dense(4)), (8, 32, 16, 16)


def attending(depth=4):
    def attend(F, x, mix, dropout, norm):
        query, key, value = F.split(mix(x), 3, axis=-1)
        weights = dropout(F.softmax(F.batch_dot(query, key, transpose_b=True) / 8))
        return norm(x + F.batch_dot(weights, value))

    layers = []
    for _ in range(depth):
        layers.append(Model(attend, nn.Dense(384, flatten=False), nn.Dropout(0.1), nn.LayerNorm()))
        layers.append(residual(nn.Dense(128, flatten=False), nn.GELU(), nn.Dropout(0.1)))
    return sequence(*layers), (4, 64, 128)


def tangled():
    """A shared layer, a long skip, a stock operator in the middle, and two outputs."""

    def forward(F, x, first, shared, norm, last):
        early = first(x)
        hidden = shared(F.tanh(norm(shared(early))))
        hidden = shared(F.sort(hidden, axis=-1) * 0.5 + hidden)
        return last(F.concat(early, F.relu(hidden))), hidden

    return Model(forward, nn.Dense(256), nn.Dense(256), nn.BatchNorm(), nn.Dense(256)), (64, 256)


def results(build, mark, hybrid, level):
    mx.random.seed(3)
    net, shape = build()
    net.initialize(mx.init.Xavier())
    x = exact(shape)
    x.attach_grad()
    net(x)
    if level == "O2":
        amp.prepare(net)
    net.hybridize(hybrid)
    mark(net)
    found = []
    for retain_graph in False, True:
        with autograd.record():
            outputs = net(x)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        for _ in range(1 + retain_graph):
            autograd.backward(outputs, [exact(y.shape, 1) for y in outputs], retain_graph)
            params = net.collect_params().values()
            arrays = [p.data() if p.grad_req == "null" else p.grad() for p in params]
            found += [floats(array) for array in (*outputs, x.grad, *arrays)]
    return found


@pytest.mark.parametrize("build", [convolutional, attending, tangled])
@pytest.mark.parametrize(("dtype", "level"), [("bfloat16", "O1"), ("float16", "O2")])
def test_gradients_and_statistics_are_the_same_bits(build, hybrid, dtype, level):
    amp.init(dtype, opt_level=level, layout_optimization=True)
    expected = results(build, id, hybrid, level)
    assert all(np.isfinite(x).all() for x in expected) and np.abs(expected[2]).max() > 0

    def in_part(net):
        gluon_mp.recompute(list(net._children.values())[2])

    for mark in gluon_mp.recompute, in_part:
        for found, wanted in zip(results(build, mark, hybrid, level), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


def activations(depth, hybrid, mark=gluon_mp.recompute):
    net = sequence(*(nn.Dense(256, "tanh", in_units=256) for _ in range(depth)))
    net.initialize()
    net.hybridize(hybrid)
    x = exact((512, 256))
    net(x)
    mark(net)
    return measure_memory(net, [x]).sizes["activations"] / (2 * x.size)


def test_what_is_kept_grows_as_the_square_root_of_the_depth(hybrid):
    amp.init("bfloat16")
    assert activations(64, hybrid, id) > 60
    kept = [activations(depth, hybrid) for depth in (16, 64)]
    assert 3 < kept[0] < 10 and kept[0] < kept[1] < 17


def test_only_the_marked_block_is_recomputed():
    amp.init("bfloat16")
    half = activations(32, True, lambda net: gluon_mp.recompute(net[:16]))
    assert 16 + 3 < half < 16 + 10


def test_it_warns_where_it_can_do_nothing():
    net = gluon_mp.recompute(nn.Dense(2, in_units=2))
    net.initialize()
    trainer = gluon_mp.Trainer(net.collect_params(), "sgd")
    with autograd.record():
        loss = net(nd.ones((1, 2)))
    loss.backward()
    with pytest.warns(UserWarning, match="recompute saves nothing"):
        trainer.step(1)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="Block, not function"):
        gluon_mp.recompute(activations)
    with pytest.raises(ValueError, match="no parameters"):
        gluon_mp.recompute(gluon.nn.Dropout(0.5))
