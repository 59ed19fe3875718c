"""Gluon code cannot tell that we are there: each way of touching an array works as in stock."""

import resource
import signal
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from gluon_mp._mxnet.gluon.buffers import host_view
from tests.runtime.helpers import WRITES, backward, ones
from tests.support import assert_close, exact, floats, initialize, sequence, step

LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


MODES = {
    "eager": None,
    "hybridized": {},
    "static": {"static_alloc": True, "static_shape": True},
}


@pytest.fixture(params=MODES)
def start(request, dtype, lowering):
    """Turns AMP on for a model, in each mode."""

    def start(net, level="O1"):
        amp.init(dtype, layout_optimization=True, opt_level=level, loss_scale=1)
        amp.prepare(net)
        if MODES[request.param] is not None:
            net.hybridize(**MODES[request.param])
        return net

    return start


@LEVELS
def test_a_layer_that_is_frozen_and_thawed_learns_again(start, level):
    net = start(sequence(ones(), ones()), level)
    for request, value in (("write", 2), ("null", 3), ("write", 4), ("add", 5), ("write", 6)):
        net[0].weight.grad_req = request
        for _ in range(2):
            backward(net, value)
        if request != "null":
            assert floats(net[0].weight.grad()) == value * (2 if request == "add" else 1)


@LEVELS
@pytest.mark.parametrize("before", ["write", "add", "null"])
@pytest.mark.parametrize("asked, expected", [("add", 6), ("write", 3)])
def test_attach_grad_on_a_weight_decides_where_its_gradient_goes(
    start, level, before, asked, expected
):
    net = start(sequence(ones(), ones()), level)
    net[0].weight.grad_req = before
    backward(net)
    weight = net[0].weight.data()
    weight.attach_grad(asked)
    backward(net)
    backward(net)
    assert floats(weight.grad) == expected


def test_attach_grad_from_before_amp_is_honoured(start):
    net = ones()
    weight = net.weight.data()
    weight.attach_grad("add")
    start(net)
    backward(net)
    backward(net)
    assert floats(weight.grad) == 6


@LEVELS
def test_one_row_that_changes_inside_a_bulk_is_seen(start, level):
    net, x = start(ones(64, 64), level), nd.ones((1, 64))
    net(x).wait_to_read()
    with mx.engine.bulk(100):
        found = []
        for value in (2, 3):
            net.weight.data()[37] = value
            found.append(net(x))
    assert [y[0, 37].asscalar() for y in found] == [128, 192]


def test_a_weight_that_is_written_through_dlpack_is_seen(start):
    net, x = start(ones()), nd.ones((1, 1))
    alias = nd.from_dlpack(net.weight.data().to_dlpack_for_write())
    for value in (2, 3):
        net(x).wait_to_read()
        alias[:] = value
        alias.wait_to_read()
        assert net(x).asscalar() == value


@LEVELS
@WRITES
def test_a_shared_weight_that_is_set_within_a_recording_is_seen(start, level, write):
    layer = ones()
    start(layer, level)
    for _ in range(2):
        layer.weight.set_data(nd.ones((1, 1)))
        with autograd.record():
            assert layer(layer(nd.ones((1, 1)))).asscalar() == 1
            with autograd.pause():
                write(layer.weight)
            assert layer(nd.ones((1, 1))).asscalar() == 0


@LEVELS
def test_stocks_trainer_and_operators_update_16_bit_weights(start, level, recwarn):
    net = start(ones(), level)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25, "momentum": 0.5})
    for _ in range(2):
        backward(net, 1)
        trainer.step(1)
    weight = net.weight.data()
    assert floats(weight) == 1 - 0.25 - 0.375
    nd.sgd_update(weight, net.weight.grad(), lr=0.125, out=weight)
    assert floats(weight) == 0.25
    is_bfloat16 = gluon_mp.asnumpy(weight).dtype.name == "bfloat16"
    assert any("gluon_mp.Trainer" in str(w.message) for w in recwarn) == is_bfloat16


@LEVELS
def test_an_operator_hook_sees_stocks_layers(dtype, level):
    def names_seen():
        seen = []
        net.register_op_hook(lambda name, op, array: seen.append((name, op)))
        net(nd.ones((1, 1))).wait_to_read()
        return seen

    net = sequence(ones(activation="relu"), ones())
    net.hybridize()
    expected = names_seen()
    amp.init(dtype, opt_level=level)
    amp.prepare(net)
    with pytest.warns(UserWarning, match="register_op_hook"):
        assert names_seen() == expected != []


def test_a_model_that_stock_has_fused_says_why_it_stays_float32():
    net, x = sequence(nn.Conv2D(4, 1), nn.Activation("relu")), nd.ones((1, 4, 2, 2))
    net.initialize()
    expected = net(x).asnumpy()
    net.optimize_for(x, backend="MKLDNN")
    amp.init("bfloat16")
    with pytest.warns(UserWarning, match="optimize_for"):
        np.testing.assert_allclose(net(x).asnumpy(), expected, atol=1e-6)


def test_explain_leaves_a_trainer_its_watch_on_the_statistics():
    net = sequence(ones(2), nn.BatchNorm(in_channels=2))
    net[1].initialize()
    trainer = gluon_mp.Trainer(net.collect_params(), "sgd", max_grad_norm=1)
    amp.explain(net, nd.ones((2, 1)))
    backward(net, np.nan)
    assert not trainer.step(1)
    assert net[1].running_var.data().asnumpy().tolist() == [1, 1]


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("largest", ["-symbol.json", "-0000.params"])
def test_an_export_that_does_not_fit_leaves_both_old_files(tmp_path, mixed, largest):
    net = ones(1 if largest.endswith("json") else 2000)
    net.hybridize()
    amp.init("bfloat16", opt_level="O1" if mixed else "O0")
    net(nd.ones((1, 1)))
    net.export(str(tmp_path / "net"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    net.weight.set_data(net.weight.data() * 2)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (len(before[tmp_path / f"net{largest}"]) - 30, limits[1])
    )
    try:
        with pytest.raises(OSError):
            net.export(str(tmp_path / "net"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_old_pickles_still_resolve():
    assert sys.modules["gluon_mp.optimizer._state"].State
    assert sys.modules["gluon_mp.optimizer._mixin"]._unpickle


@LEVELS
def test_each_call_in_a_recording_may_have_a_backward_pass_of_its_own(start, level):
    net = start(sequence(ones(), ones()), level)
    for _ in range(3):
        with autograd.record():
            results = [net(nd.full((1, 1), value)) for value in (2, 3)]
        for y, value in zip(results, (2, 3), strict=True):
            y.backward()
            assert floats(net[0].weight.grad()) == value


def test_threads_may_make_the_first_call_together():
    program = """
import threading
from gluon_mp._native import program
gate, cores = threading.Barrier(8), []
def first():
    gate.wait()
    cores.append(id(program.core()))
threads = [threading.Thread(target=first) for _ in range(8)]
[t.start() for t in threads], [t.join() for t in threads]
assert len(cores) == 8 and len(set(cores)) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_a_weight_in_shared_memory_is_read_anew_at_each_call():
    shared = mx.Context("cpu_shared", 0)
    net = nn.Dense(1, in_units=1, use_bias=False, weight_initializer="ones")
    net.initialize(ctx=shared)
    net.hybridize()
    amp.init("bfloat16")
    x, values = nd.ones((1, 1), shared), host_view(net.weight.data())
    assert net(x).asscalar() == net(x).asscalar() == 1
    values[:] = 2  # as another process would, unseen by this one's engine
    assert net(x).asscalar() == 2


def test_a_gradient_that_is_attached_while_amp_is_off_is_followed():
    net, x = sequence(ones(), ones()), nd.ones((1, 1))
    net.hybridize()
    trainer = gluon_mp.Trainer(net.collect_params(), "sgd", max_grad_norm=1)

    def two_passes():
        amp.init("bfloat16")
        for _ in range(2):
            with autograd.record():
                net(x).backward()
        amp.reset()
        return net[0].weight.data().grad.asscalar()

    assert two_passes() == 1
    net[0].weight.data().attach_grad("add")
    assert two_passes() == 2 and trainer


def test_a_new_layer_can_share_parameters_that_have_been_cast(dtype):
    amp.init(dtype, opt_level="O2")
    first = amp.prepare(nn.Dense(1, in_units=1, weight_initializer="ones"))
    first.initialize()
    second = nn.Dense(1, in_units=1, params=first.params)
    assert second.weight is first.weight and second(nd.full((1, 1), 3)).asscalar() == 3


def test_a_function_before_a_float32_pooling_reads_its_own_gradient():
    class Double(autograd.Function):
        def forward(self, x):
            return x * 2

        def backward(self, dy):
            return dy * 2

    amp.init("bfloat16")
    for _ in range(50):  # stock reads freed memory, which goes wrong about one time in four
        x = nd.ones((3, 2, 3, 3))
        x.attach_grad()
        with autograd.record():
            y = nd.Pooling(Double()(x * 1), kernel=(2, 2), stride=(2, 2), pool_type="avg") * 1
        y.backward()
        assert (x.grad.asnumpy() == [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 0]]).all()


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [{"strides": 2, "output_padding": 1}, {"padding": 3, "groups": 2}, {"use_bias": False}],
)
def test_a_float32_transposed_convolution_gets_its_gradients(settings, calls, dtype, hybrid):
    # Stock crashes with two calls, and with one if loss scaling sends gradients to new arrays.
    net, x = nn.Conv2DTranspose(8, 3, in_channels=8, **settings), exact((2, 8, 7, 9))
    expected = step(initialize(net, x), [x])
    amp.init(dtype, fp32_ops=["Deconvolution"])
    net.hybridize(hybrid)
    x.attach_grad()
    with autograd.record():
        outputs = [net(x) for _ in range(calls)]
    autograd.backward(outputs, [exact(outputs[0].shape, 50) / calls] * calls)
    found = {name: floats(param.grad()) for name, param in net.collect_params().items()}
    found |= {"output 0": floats(outputs[0]), "input 0": floats(x.grad)}
    assert_close(found, expected, "float16", roundings=0.01)
