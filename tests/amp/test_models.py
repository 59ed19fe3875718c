"""Kinds of model on which stock AMP crashes, or gives a wrong gradient."""

import functools

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from tests.support import (
    Model,
    assert_close,
    check,
    error,
    exact,
    floats,
    half,
    initialize,
    sequence,
    step,
)

IMAGE, STEPS = (2, 4, 6, 6), (5, 3, 8)


def after_conv(function, *layers):
    return Model(lambda F, x, conv, *rest: function(F, conv(x), *rest), nn.Conv2D(4, 1), *layers)


def after_dense(function, *layers):
    dense = nn.Dense(8, flatten=False)
    return Model(lambda F, x, first, *rest: function(F, first(x), *rest), dense, *layers)


def scan(F, x, dense):
    def body(item, state):
        state = F.tanh(dense(item) + state)
        return state, state

    return F.contrib.foreach(body, x, F.zeros_like(F.sum(x, axis=0)))[0]


def branch(F, x):
    return F.contrib.cond(F.sum(x * x) > 0, lambda: x * 2, lambda: x * 3)


def sources(F, x):
    noise = F.random.uniform(shape=(1, 4, 1, 1)) * 0
    return F.broadcast_add(F.broadcast_add(x, F.arange(6) + F.zeros((6,))), noise)


def ctc(F, x):
    return F.CTCLoss(x, F.ones((3, 2)))


def attention(F, x):
    scores = F.batch_dot(x, x, transpose_b=True) * 0.125
    return F.batch_dot(F.softmax(scores + (1 - F.ones_like(scores)) * -1e9), x)


MODELS = {
    "mixed concat": (lambda: after_conv(lambda F, y: F.concat(y, F.exp(y * 0.25))), IMAGE),
    "transposed convolution": (
        lambda: sequence(nn.Conv2D(8, 3), nn.Conv2DTranspose(3, 4, 2)),
        IMAGE,
    ),
    "sources": (lambda: after_conv(sources), IMAGE),
    "PReLU": (lambda: sequence(nn.Conv2D(4, 1), nn.PReLU()), IMAGE),
    "group norm": (lambda: sequence(nn.Conv2D(4, 1, use_bias=False), nn.GroupNorm(2)), IMAGE),
    "instance norm": (lambda: sequence(nn.Conv2D(4, 3, use_bias=False), nn.InstanceNorm()), IMAGE),
    "sync norm": (
        lambda: sequence(
            nn.Conv2D(4, 3, use_bias=False), gluon.contrib.nn.SyncBatchNorm(num_devices=1)
        ),
        IMAGE,
    ),
    "pixel shuffle": (lambda: sequence(nn.Conv2D(8, 1), gluon.contrib.nn.PixelShuffle2D(2)), IMAGE),
    "the model's own casts": (
        lambda: after_conv(lambda F, y: y.astype("float64").astype("float32") * 2),
        IMAGE,
    ),
    "indices": (lambda: after_dense(lambda F, y: F.take(y, F.arange(2, 4), axis=2)), STEPS),
    "CTC": (lambda: after_dense(ctc), STEPS),
    "attention": (lambda: after_dense(attention), STEPS),
    "dot of 3D arrays": (lambda: after_dense(lambda F, y: F.dot(y, y.transpose())), STEPS),
    "LSTM layer": (
        lambda: after_dense(lambda F, y, r, d: d(r(y)), gluon.rnn.LSTM(6), nn.Dense(3)),
        STEPS,
    ),
    "GRU cell": (
        lambda: Model(lambda F, x, c: c.unroll(3, x, merge_outputs=True)[0], gluon.rnn.GRUCell(6)),
        STEPS,
    ),
    "foreach": (lambda: after_dense(scan, nn.Dense(8, in_units=8)), STEPS),
}


@pytest.mark.parametrize("name", MODELS)
def test_gives_the_gradients_of_fp32(name, dtype, hybrid, lowering):
    make, shape = MODELS[name]
    check(make(), [shape], dtype, roundings=4, hybrid=hybrid)


@pytest.mark.parametrize("name", MODELS)
def test_runs_with_16_bit_parameters(name, dtype, hybrid):
    make, shape = MODELS[name]
    net, x = make(), exact(shape)
    expected = step(initialize(net, x), [x])
    amp.init(dtype, opt_level="O3")
    amp.prepare(net).hybridize(hybrid)
    assert_close(step(net, [x]), expected, dtype, roundings=4)


def test_cond_runs(dtype, hybrid):
    """Forward only: stock leaves the gradient of a hybridized `cond` uninitialised, in fp32 too."""
    net, x = after_dense(branch), exact(STEPS)
    expected = floats(initialize(net, x)(x))
    amp.init(dtype)
    net.hybridize(hybrid)
    assert_close({"y": floats(net(x))}, {"y": expected}, dtype)


@pytest.mark.parametrize("nested", [False, True])
def test_gluoncv_segmentation_loss(nested, dtype, lowering):
    from gluoncv.loss import SoftmaxCrossEntropyLoss

    conv, loss = nn.Conv2D(300, 1), SoftmaxCrossEntropyLoss()
    x, label = exact(IMAGE), nd.array(np.arange(228, 300).reshape(2, 6, 6))
    initialize(conv, x)
    forward = lambda F, x, label, *_: loss(conv(x), label)  # noqa: E731
    net = Model(forward, conv) if nested else functools.partial(forward, nd)
    assert_scaled_step_follows_fp32(lambda: net(x, label), conv, dtype)


def assert_scaled_step_follows_fp32(forward, conv, dtype):
    with autograd.record():
        forward().backward()
    expected, before = floats(conv.weight.grad()), floats(conv.weight.data())
    amp.init(dtype, loss_scale=256)
    trainer = gluon_mp.Trainer(conv.collect_params(), "sgd", {"learning_rate": 1})
    with autograd.record(), amp.scale_loss(forward(), trainer) as scaled:
        scaled.backward()
    assert trainer.step(1)
    assert error(before - floats(conv.weight.data()), expected) < 0.01


HEADS = {
    "SoftmaxOutput": lambda F, y, label: F.SoftmaxOutput(y, label, multi_output=True),
    "regression": lambda F, y, label: F.LinearRegressionOutput(F.mean(y, axis=1), label),
    "MakeLoss": lambda F, y, label: F.MakeLoss(F.square(y), grad_scale=0.5),
    "make_loss": lambda F, y, label: F.make_loss(F.square(y)),
}


@pytest.mark.parametrize("head", HEADS)
def test_loss_heads_follow_the_loss_scale(head, dtype, hybrid, lowering):
    conv = nn.Conv2D(3, 1)
    net = Model(lambda F, x, label, c: HEADS[head](F, c(x), label), conv)
    x, label = exact(IMAGE), nd.array(np.arange(72).reshape(2, 6, 6) % 3)
    initialize(net, x, label).hybridize(hybrid)
    assert_scaled_step_follows_fp32(lambda: net(x, label), conv, dtype)


def test_norms_of_large_float16_values_do_not_overflow(hybrid, lowering):
    amp.init("float16")
    net = Model(lambda F, x: [F.L2Normalization(half(F, x)), F.norm(half(F, x))])
    net.hybridize(hybrid)
    unit, length = net(nd.full((1, 4), 200))
    assert unit.asnumpy().tolist() == [[0.5] * 4] and length.asscalar() == 400
    values = [nd.full((4,), 200, dtype="float16")]
    assert gluon.utils.clip_global_norm(values, 100) == 400
    assert values[0].asnumpy().tolist() == [50] * 4


@pytest.mark.parametrize(
    "probability", [lambda F, x: F.sigmoid(x), lambda F, x: F.clip(x, 0, 0.9999)]
)
def test_a_probability_near_one_keeps_a_finite_logarithm(probability, dtype, hybrid, lowering):
    net, x = Model(lambda F, x: F.log(1 - probability(F, half(F, x)))), nd.array([9])
    expected = net(x).asscalar()
    amp.init(dtype)
    net.hybridize(hybrid)
    assert net(x).asscalar() == pytest.approx(expected, rel=1e-3)


def test_a_broadcast_gradient_sums_in_fp32(dtype, hybrid, lowering):
    amp.init(dtype, opt_level="O3")
    net = Model(lambda F, x: F.broadcast_to(half(F, x), (1, 8192)))
    net.hybridize(hybrid)
    x = nd.ones((1, 1))
    x.attach_grad()
    with autograd.record():
        net(x).backward()
    assert x.grad.asscalar() == 8192


def test_labels_and_indices_are_never_cast(dtype, hybrid, lowering):
    amp.init(dtype)
    table = nn.Embedding(5000, 1)
    table.initialize()
    table.weight.set_data(nd.arange(5000).reshape(-1, 1) % 7)
    amp.reset()
    gluon_mp.cast(table, dtype)
    net = Model(lambda F, i, t: F.take(t(F.arange(5000)), i) + t(i), table)
    net.hybridize(hybrid)
    assert net(nd.array([4099])).asscalar() == 2 * (4099 % 7)


def test_a_sparse_embedding_keeps_its_sparse_gradient(dtype, hybrid):
    net = sequence(nn.Embedding(9, 4, sparse_grad=True), nn.Dense(3))
    ids = nd.array([[1, 5], [5, 2]])
    expected = step(initialize(net, ids), [ids], input_gradients=False)
    amp.init(dtype)
    net.hybridize(hybrid)
    assert_close(step(net, [ids], input_gradients=False), expected, dtype)
    assert net[0].weight.grad().indices.asnumpy().tolist() == [1, 2, 5]


def test_a_shape_that_only_the_data_decides(dtype, hybrid):
    def forward(F, x, keep, first, second):
        return second(F.contrib.boolean_mask(first(x), keep))

    net = Model(forward, nn.Dense(4, in_units=8), nn.Dense(2, in_units=4))
    inputs = [exact((3, 8)), nd.array([1, 0, 1])]
    expected = step(initialize(net, *inputs), inputs, input_gradients=False)
    amp.init(dtype)
    net.hybridize(hybrid)
    assert_close(step(net, inputs, input_gradients=False), expected, dtype, roundings=3)


def test_a_custom_operator_gets_fp32(dtype, hybrid, lowering):
    seen = []

    class Double(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            seen.append(in_data[0].dtype)
            self.assign(out_data[0], req[0], in_data[0] * 2)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            seen.append(out_grad[0].dtype)
            self.assign(in_grad[0], req[0], out_grad[0] * 2)

    @mx.operator.register("double")
    class Properties(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Double()

    check(after_conv(lambda F, y: F.Custom(y, op_type="double")), [IMAGE], dtype, hybrid=hybrid)
    assert set(seen) == {np.float32}


def test_an_imported_symbol_block_is_mixed(dtype, lowering, tmp_path):
    net, x = sequence(nn.Conv2D(4, 3, use_bias=False), nn.BatchNorm(), nn.Dense(3)), exact(IMAGE)
    initialize(net, x).hybridize()
    expected = step(net, [x])
    net.export(str(tmp_path / "net"))
    files = (str(tmp_path / "net-symbol.json"), "data", str(tmp_path / "net-0000.params"))
    imported = gluon.SymbolBlock.imports(*files)
    amp.init(dtype, layout_optimization=True)
    actual = step(imported, [x])
    assert_close(actual, expected, dtype, roundings=3)
    assert error(actual["output 0"], expected["output 0"]) > 1e-5


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


def test_numpy_operators(numpy_mode, dtype, hybrid, lowering):
    def forward(F, x, conv, dense):
        y = F.npx.relu(conv(x) + 4) * 2
        y = dense(F.np.concatenate([y, F.np.exp(-y)], axis=1).reshape(2, -1))
        square = F.np.matmul(y, F.np.transpose(y)) + F.np.tensordot(y, y, axes=((1,), (1,)))
        return F.np.mean(square) + F.npx.softmax(y) + F.np.take(y.reshape(-1), F.np.ones(())) * y

    net, x = Model(forward, nn.Conv2D(4, 1), nn.Dense(5)), exact(IMAGE).as_np_ndarray()
    net.initialize()

    def run():
        with autograd.record():
            y = net(x)
        y.backward()
        assert isinstance(y, mx.np.ndarray)
        return {"y": floats(y), **{k: floats(p.grad()) for k, p in net.collect_params().items()}}

    expected = run()
    amp.init(dtype, layout_optimization=hybrid)
    net.hybridize(hybrid)
    actual = run()
    assert_close(actual, expected, dtype, roundings=4)
    assert error(actual["y"], expected["y"]) > 0
