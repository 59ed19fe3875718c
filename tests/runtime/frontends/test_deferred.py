"""Eager operators that wait in a trace behave as if they had run at once."""

import copy

import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._runtime.frontends.eager.trace import model_of
from tests.runtime.helpers import WRITES, backward, ones
from tests.support import Model, error, floats, sequence


@WRITES
def test_a_write_does_not_overtake_the_work_before_it(dtype, write):
    def forward(F, x, layer):
        y = layer(x)
        write(layer.weight)
        return y

    amp.init(dtype)
    assert Model(forward, ones())(nd.ones((1, 1))).asscalar() == 1


def test_a_waiting_result_keeps_the_mode_that_it_was_asked_in(dtype):
    def forward(F, x, layer):
        y = layer(x)
        with autograd.pause():
            still = y * 5
        with autograd.predict_mode():
            whole = F.Dropout(y, 0.99)
        return still + whole

    amp.init(dtype)
    layer = ones()
    with autograd.record():
        y = Model(forward, layer)(nd.ones((1, 1)))
    y.backward()
    assert (y.asscalar(), layer.weight.grad().asscalar()) == (6, 1)


def test_a_view_of_a_waiting_result_shares_its_memory(dtype):
    def forward(F, x, layer):
        y = layer(x)
        view = y.reshape((2, 2))
        view[0] = 7
        return y

    amp.init(dtype)
    assert Model(forward, ones(4))(nd.ones((1, 1))).asnumpy().tolist() == [[7, 7, 1, 1]]


def test_a_waiting_result_looks_like_any_array(dtype):
    def forward(F, x, layer):
        y = layer(x)
        seen.extend([y.shape, y.ndim, y.size, len(y), y.dtype, y.context, y.stype, y.__class__])
        seen.extend([repr(y), copy.deepcopy(y).asnumpy().tolist(), y.astype("int32").dtype])
        return y

    net, seen = Model(forward, ones(2)), []
    net(nd.ones((3, 1)))
    expected, seen = seen, []
    amp.init(dtype)
    assert type(net(nd.ones((3, 1)))) is nd.NDArray and seen == expected


def test_backward_from_one_eager_output_leaves_the_other_heads_gradient(dtype):
    net = Model(lambda F, x, trunk, a, b: (a(h := trunk(x)), b(h)), ones(), ones(), ones())
    amp.init(dtype)
    with autograd.record():
        first, second = net(nd.array([[2.0]]))
    first.backward(nd.array([[3.0]]), retain_graph=True)
    assert [floats(layer.weight.grad()) for layer in net.layers] == [6, 6, 0]
    second.backward(nd.array([[5.0]]))
    assert [floats(layer.weight.grad()) for layer in net.layers] == [10, 6, 10]


def test_a_result_that_is_read_under_pause_is_still_recorded(dtype):
    def forward(F, x, layer):
        y = layer(x)
        with autograd.pause():
            y.asnumpy()
        return y

    net = Model(forward, ones())
    amp.init(dtype)
    backward(net)
    assert floats(net.layers[0].weight.grad()) == 3


def test_a_first_eager_call_rounds_as_the_later_ones_do(dtype):
    net = sequence(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(5), nn.Dense(2))
    net.initialize()
    amp.init(dtype)
    x = nd.random.normal(shape=(2, 3, 5, 5))
    np.testing.assert_array_equal(net(x).asnumpy(), net(x).asnumpy())


@pytest.mark.real_sizes
def test_a_small_eager_product_runs_as_stocks_and_a_large_one_does_not(dtype):
    # With so many operators, the size of each product is all that decides.
    layer = sequence(*(nn.Dense(256, "tanh", in_units=256) for _ in range(7)))
    layer.initialize()
    inputs = [nd.random.normal(shape=(rows, 256)) for rows in (2, 256)]
    expected = [layer(x).asnumpy() for x in inputs]
    amp.init(dtype)
    assert [(layer(x).asnumpy() == y).all() for x, y in zip(inputs, expected, strict=True)] == [
        1,
        0,
    ]


@pytest.mark.real_sizes
@pytest.mark.parametrize("kind", [nn.Conv2D, nn.Conv2DTranspose])
def test_the_smallest_eager_convolution_is_kept_from_stock(kind, dtype):
    layer = kind(1, 1, in_channels=1, weight_initializer="ones")
    layer.initialize()
    amp.init(dtype)
    assert layer(nd.full((1, 1, 1, 1), 1 + 2**-12)).asscalar() == 1


def test_a_setting_that_changes_at_every_call_stops_being_compiled(dtype):
    net = Model(lambda F, x, layer: layer(x) * factor, ones())
    amp.init(dtype)
    for factor in range(100):
        assert net(nd.ones((1, 1))).asscalar() == factor
    assert model_of.cache_info().currsize < 30


def test_a_result_that_is_kept_before_an_exception_has_its_value(dtype):
    kept = []

    def forward(F, x, layer):
        kept.append(layer(x))
        raise KeyError

    amp.init(dtype)
    x = nd.ones((1, 1))
    with pytest.raises(KeyError):
        Model(forward, ones())(x)
    x[:] = 0
    assert kept[0].asscalar() == 1


@pytest.mark.no_size_threshold
@pytest.mark.parametrize("is_trained", [True, False])
def test_holding_an_activation_does_not_change_the_precision_of_its_readers(is_trained):
    """Each held result splits a recorded trace. A fixed filter's result must stay precise."""
    held = []

    def forward(F, x, layer):
        held[:] = [layer(x).reshape((0, 0, -1))]
        return F.batch_dot(held[0], held[0], transpose_b=True)

    net, x = Model(forward, nn.Conv1D(8, 1, in_channels=8)), nd.random.normal(shape=(2, 8, 16))
    net.initialize()
    net.collect_params().setattr("grad_req", "write" if is_trained else "null")
    amp.init("bfloat16")
    with autograd.record():
        y = floats(net(x))
    hidden = floats(held[0])
    deviation = error(y, hidden @ hidden.transpose(0, 2, 1))
    assert 1e-4 < deviation < 0.02 if is_trained else deviation < 1e-5
