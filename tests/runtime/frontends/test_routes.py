"""An operator means the same when it is small and goes to stock as when it goes to the core."""

import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn, rnn

from gluon_mp import amp
from gluon_mp._native import loader
from tests.support import Model, error, exact, floats, initialize

pytestmark = pytest.mark.real_sizes
native = pytest.mark.skipif(bool(loader.absence()), reason="only the core has such an RNN")


@pytest.mark.parametrize("is_on", [True, False], ids=["casting", "casting off"])
@pytest.mark.parametrize("size", [4, 256])
def test_a_bias_is_trained_beside_a_frozen_weight(size, is_on):
    layer, x = nn.Dense(size), exact((size, size))
    initialize(layer, x).weight.grad_req = "null"
    expected = floats(layer(x))
    amp.init("bfloat16")
    with amp.autocast(is_on), autograd.record():
        y = layer(x)
    y.backward()
    assert (floats(layer.bias.grad()) == size).all() and error(floats(y), expected) < 0.01


@native
@pytest.mark.parametrize("batch", [2, 128])
def test_a_recurrent_layer_stops_at_each_samples_length(batch):
    layer = rnn.LSTM(64, bidirectional=True, use_sequence_length=True, input_size=8)
    twin = rnn.LSTM(64, bidirectional=True, input_size=8, params=layer.params)
    layer.initialize()
    x = exact((5, batch, 8))
    expected = floats(twin(x[:3]))
    amp.init("bfloat16")
    y = floats(layer(x, sequence_length=nd.full((batch,), 3, dtype="int32")))
    assert error(y[:3], expected) < 0.02 and not y[3:].any()


@native
@pytest.mark.parametrize("batch", [2, 128])
def test_a_recurrent_layer_applies_its_dropout(batch):
    layer, x = rnn.LSTM(64, 2, dropout=0.5, input_size=8), exact((5, batch, 8))
    layer.initialize()
    amp.init("bfloat16")
    with autograd.record():
        dropped = floats(layer(x))
    assert error(dropped, floats(layer(x))) > 0.3


def test_max_pooling_has_its_gradient_outside_training_mode():
    x = nd.array(np.random.default_rng(0).permutation(64).reshape(1, 1, 8, 8))
    x.attach_grad()
    amp.init("bfloat16")
    with autograd.record(train_mode=False):
        y = Model(lambda F, x, pool: pool(x), nn.MaxPool2D())(x)
    y.backward()
    np.testing.assert_array_equal(floats(x.grad), np.isin(floats(x), floats(y)))


@pytest.mark.parametrize("shape", [(2, 4, 9), (2, 2, 3, 4, 4)])
@pytest.mark.parametrize("pools_first", [False, True])
def test_a_float32_batch_norm_takes_a_poolings_layouts(shape, pools_first, hybrid):
    """oneDNN's backward pass raises on those, so the reference flattens the image first."""
    kernel = (1,) * (len(shape) - 2)

    def gradient(flattens):
        def forward(F, x, norm):
            x = F.Pooling(x, kernel=kernel, global_pool=True) if pools_first else x + 1
            y = norm(x.reshape((0, 0, -1, 1)) if flattens else x)
            return F.Pooling(y, kernel=(1, 1) if flattens else kernel, global_pool=True).flatten()

        net, x = Model(forward, nn.BatchNorm(epsilon=1, in_channels=shape[1])), data.copy()
        net.initialize()
        net.hybridize(hybrid)
        x.attach_grad()
        with autograd.record():
            y = net(x)
        y.backward(head)
        return floats(x.grad)

    data, head = nd.random.normal(shape=shape), nd.random.normal(shape=shape[:2])
    expected = gradient(flattens=True)
    amp.init("bfloat16")
    assert error(gradient(flattens=False), expected) < 1e-4


@pytest.mark.parametrize("is_numpy", [False, True])
@pytest.mark.parametrize("exponent", [2, 2.5])
def test_a_power_has_stocks_bits(exponent, is_numpy):
    values = [*np.random.normal(size=99), 0, -0.0, 1e30, 1e-30, np.inf, np.nan]

    def power_and_gradient():
        x = nd.array(values).as_np_ndarray() if is_numpy else nd.array(values)
        x.attach_grad()
        with autograd.record():
            y = x**exponent
        y.backward(x * 3)
        return [floats(y), floats(x.grad)]

    expected = power_and_gradient()
    amp.init("bfloat16")
    np.testing.assert_array_equal(power_and_gradient(), expected)
