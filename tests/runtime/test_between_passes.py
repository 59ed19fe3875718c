"""What a program does between the forward and the backward pass gives stock's gradients."""

import ctypes
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn, rnn

import gluon_mp
from gluon_mp import amp
from gluon_mp._mxnet.arrays import invoke
from gluon_mp._native import loader, program
from tests.support import Model, assert_close, exact, floats, initialize, sequence

#: Every eager product in these is large enough to reach the core.
NETS = {
    "layer norm": lambda: (
        sequence(nn.Dense(128), nn.LayerNorm(), nn.Dense(128), nn.GELU(), nn.Dense(128)),
        (128, 128),
    ),
    "batch norm": lambda: (
        sequence(
            nn.Conv2D(8, 3, use_bias=False),
            nn.BatchNorm(),
            nn.Activation("tanh"),
            nn.AvgPool2D(),
            nn.Conv2DTranspose(4, 3),
        ),
        (4, 3, 8, 8),
    ),
    "lstm": lambda: (sequence(rnn.LSTM(32, 2), nn.Dense(512, flatten=False)), (8, 16, 32)),
    "gru": lambda: (sequence(rnn.GRU(32, bidirectional=True)), (8, 32, 32)),
}
native = pytest.mark.skipif(bool(loader.absence()), reason="it is about the native core")


def trained(net):
    return [p for p in net.collect_params().values() if p.grad_req != "null"]


def gradients(net, x):
    return {p.name: floats(p.grad()) for p in trained(net)} | {"input": floats(x.grad)}


def compare(scenario, name, hybrid, level="O1", roundings=6):
    """Runs `scenario(net, x)` in stock and then, from the same weights, in bfloat16."""
    net, shape = NETS[name]()
    found = []
    for is_mixed in False, True:
        x = exact(shape)
        initialize(net, x).hybridize(hybrid)
        x.attach_grad()
        if is_mixed:
            amp.init("bfloat16", opt_level=level, layout_optimization=True)
            amp.prepare(net)
        found.append(scenario(net, x))
    assert_close(found[1], found[0], "bfloat16", roundings)
    assert any((found[0][key] != found[1][key]).any() for key in found[0])


def change(params):
    for seed, param in enumerate(params):
        param.data()[:] = param.data() * 2 + exact(param.shape, seed, 1 / 8).astype(param.dtype)


pytestmark = pytest.mark.filterwarnings("ignore:Parameter .* is already initialized")


@pytest.mark.parametrize("name", NETS)
def test_parameters_are_written_before_backward(name, hybrid):
    def scenario(net, x):
        with autograd.record():
            y = net(x)
        change(trained(net))
        y.backward(exact(y.shape, 1))
        return gradients(net, x)

    compare(scenario, name, hybrid)


@pytest.mark.parametrize("case", ["float16", "exported"])
def test_a_weight_is_written_before_a_backward_pass_that_is_repeated_or_uncached(case, hybrid):
    found = []
    for is_mixed in False, True:
        layer, x = nn.Conv2D(8, 3), exact((4, 4, 5, 7))
        initialize(layer, x).hybridize(hybrid)
        x.attach_grad()
        if case == "exported":
            layer.weight.data().to_dlpack_for_read()
        if is_mixed:
            amp.init("float16" if case == "float16" else "bfloat16")
        with autograd.record():
            y = layer(x)
        change(trained(layer))
        y.backward(exact(y.shape, 1) * 2**-20)
        found.append({"input": floats(x.grad), "weight": floats(layer.weight.grad())})
    assert_close(found[1], found[0], "bfloat16", roundings=3)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", ["layer norm", "batch norm"])
def test_a_step_comes_between_two_backward_passes(name, recomputes, hybrid):
    def scenario(net, x):
        with autograd.record():
            y = (gluon_mp.recompute(net) if recomputes else net)(x)
        y.backward(exact(y.shape, 1), retain_graph=True)
        change(trained(net))
        y.backward(exact(y.shape, 2))
        return gradients(net, x)

    compare(scenario, name, hybrid)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_retained_recurrent_layer_repeats_its_gradients_after_a_step(name, hybrid):
    """Stock's oneDNN kernel spoils its own workspace, so the first pass is the reference."""
    net, shape = NETS[name]()
    x = exact(shape)
    initialize(net[0], x).hybridize(hybrid)
    x.attach_grad()
    amp.init("bfloat16")
    with autograd.record():
        y = net[0](x)
    y.backward(exact(y.shape, 1), retain_graph=True)
    first = gradients(net[0], x)
    change(trained(net[0]))
    y.backward(exact(y.shape, 1))
    assert_close(gradients(net[0], x), first, "bfloat16", roundings=0)


@native
@pytest.mark.no_size_threshold
def test_recompute_refuses_a_large_weight_that_has_changed():
    net = sequence(*(nn.Dense(600, "tanh") for _ in range(6)))
    x = exact((4, 600))
    gluon_mp.recompute(initialize(net, x)).hybridize()
    amp.init("bfloat16")
    with autograd.record():
        y = net(x)
    net[0].weight.data()[:] = 0
    y.backward()
    with pytest.raises(mx.MXNetError, match=r"parameter of .* was written after the forward pass"):
        nd.waitall()


@pytest.mark.parametrize("rows", [4, 4096])
def test_an_input_that_an_activation_is_recomputed_from_is_copied_or_checked(rows):
    def forward(F, x, gate, first, second):
        return second(first(x) * gate)

    net = Model(forward, nn.Dense(100), nn.Dense(100))
    x, gate = exact((rows, 100)), exact((rows, 100), 1)
    initialize(net, x, gate).hybridize()

    def gradient():
        gate[:] = exact(gate.shape, 1)
        with autograd.record():
            y = net(x, gate)
        gate[:] = 2
        y.backward(exact(y.shape, 2))
        return {layer.name: floats(layer.weight.grad()) for layer in net.layers}

    expected = gradient()
    amp.init("bfloat16")
    if rows > 4 and not loader.absence():
        with pytest.raises(mx.MXNetError, match=r"input of .* was written after the forward pass"):
            gradient()
    else:
        assert_close(gradient(), expected, "bfloat16", roundings=3)


def test_statistics_move_when_stocks_do(hybrid):
    def scenario(net, x):
        found = {}
        for passes in 0, 1, 2:
            for _ in range(5):
                with autograd.record():
                    y = net(x + 1)
            for _ in range(passes):
                y.backward(retain_graph=True)
            nd.waitall()
            found |= {f"{passes} mean": floats(net[1].running_mean.data())}
            found |= {f"{passes} variance": floats(net[1].running_var.data())}
        return found

    compare(scenario, "batch norm", hybrid, roundings=1)


@native
def test_statistics_that_are_read_after_backward_have_moved():
    net, x = sequence(nn.Conv2D(64, 3), nn.BatchNorm(momentum=0)), exact((8, 16, 32, 32)) + 1
    initialize(net, x).hybridize()
    expected = floats(net[0](x)).mean(axis=(0, 2, 3))
    amp.init("bfloat16")
    with autograd.record():
        y = net(x)
    y.backward()
    np.testing.assert_allclose(floats(net[1].running_mean.data()), expected, atol=0.02)


@pytest.mark.parametrize("request_", ["write", "add"])
def test_each_of_three_calls_has_its_own_backward_at_o2(request_, hybrid, recwarn):
    def scenario(net, x):
        net.collect_params(".*(weight|bias|gamma|beta)").setattr("grad_req", request_)
        net.collect_params().zero_grad()
        with autograd.record():
            outputs = [net(exact(x.shape, seed)) for seed in range(3)]
        found = {}
        for i, y in enumerate(outputs):
            y.backward(exact(y.shape, i))
            found |= {f"{i} {p.name}": floats(p.grad()) for p in trained(net)}
            assert all(p.data()._fresh_grad for p in trained(net))
        return found

    compare(scenario, "layer norm", hybrid, "O2")
    assert not [w for w in recwarn if "backward" in str(w.message)]


@pytest.mark.parametrize("uses", [slice(0, 3), slice(1, 3)], ids=["all", "the later"])
def test_autograd_grad_of_a_shared_weight_at_o2(uses, hybrid):
    def scenario(net, x):
        net.collect_params().zero_grad()
        with autograd.record():
            outputs = [net(exact(x.shape, seed)) for seed in range(3)][uses]
        heads = [exact(y.shape, i) for i, y in enumerate(outputs)]
        found = autograd.grad(outputs, [p.data() for p in trained(net)], heads)
        assert not any(floats(p.grad()).any() for p in trained(net))
        return dict(enumerate(map(floats, found)))

    compare(scenario, "layer norm", hybrid, "O2")


def test_a_recording_keeps_the_grad_req_that_it_was_made_with(hybrid):
    def scenario(net, x):
        weight = net[0].weight
        weight.grad_req = "add"
        old = weight.grad()
        old[:] = 64
        with autograd.record():
            y = net(x)
        weight.grad_req = "write"
        with autograd.record():
            net(x).backward()
        y.backward()
        return {"old": floats(old), "new": floats(weight.grad())}

    compare(scenario, "layer norm", hybrid)


def test_a_gradient_penalty_runs_at_o2_with_casting_off(lowering):
    net = Model(lambda F, x, a, b: b(F.sigmoid(a(x))), nn.Dense(3), nn.Dense(2))
    x = exact((2, 4))
    initialize(net, x)
    x.attach_grad()

    def penalty():
        with autograd.record():
            (slope,) = autograd.grad(net(x), [x], create_graph=True)
            slope.square().backward()
        return {layer.name: floats(layer.weight.grad()) for layer in net.layers}

    expected = penalty()
    amp.init("bfloat16", opt_level="O2")
    amp.prepare(net)
    with amp.autocast(False):
        assert_close(penalty(), expected, "bfloat16")


@pytest.mark.parametrize("recorded_in", [True, False], ids=["training", "inference"])
def test_backward_differentiates_the_pass_that_ran_whatever_its_train_mode(recorded_in, hybrid):
    """Stock would use the other mode's formula, which finite differences show to be wrong."""
    net, shape = NETS["batch norm"]()
    x, step = exact(shape), exact(shape, 3) / 64
    initialize(net, x).hybridize(hybrid)
    head = exact(net(x).shape, 1)
    with autograd.train_mode() if recorded_in else autograd.predict_mode():
        expected = floats((net(x + step) - net(x - step)) * head).sum() / 2
    amp.init("bfloat16")
    x.attach_grad()
    with autograd.record(train_mode=recorded_in):
        y = net(x)
    y.backward(head, train_mode=not recorded_in)
    assert floats(x.grad * step).sum() == pytest.approx(expected, rel=0.03)


def test_a_head_gradient_of_another_size_is_refused(hybrid, lowering):
    net, shape = NETS["batch norm"]()
    initialize(net, exact(shape)).hybridize(hybrid)
    amp.init("bfloat16")
    with autograd.record():
        y = net(exact(shape))
    with pytest.raises(mx.MXNetError, match="head gradient has shape"):
        y.backward(nd.ones(y.shape)[:1])


@native
@pytest.mark.parametrize("wrong", ["gradient", "gradient's dtype", "input's dtype"])
def test_the_core_itself_checks_each_array(wrong):
    x = nd.ones((4, 4), dtype="float16" if wrong == "input's dtype" else "float32")
    x.attach_grad()
    assert program.core()
    head = nd.ones((1, 4)) if wrong == "gradient" else nd.ones((4, 4), dtype="float16")
    with pytest.raises(mx.MXNetError, match=r"has shape \(1, 4\)|dtype"):
        with autograd.record():
            y = invoke(program.OPERATOR, [x], **program.one_layer("cast", "float32", "float32"))
        y.backward(head)
        nd.waitall()


def test_a_weight_in_numpys_memory_is_not_cached(hybrid):
    values = np.ones((1, 1, 1, 1), "float32")
    layer = nn.Conv2D(1, 1, in_channels=1, use_bias=False)
    layer.initialize()
    layer.weight._data = [nd.from_numpy(values)]
    layer.weight.data()[:] = 1
    layer.hybridize(hybrid)
    amp.init("bfloat16")
    for value in 2, 3:
        layer(nd.ones((1, 1, 1, 1))).wait_to_read()
        ctypes.c_float.from_address(values.ctypes.data).value = value
        assert layer(nd.ones((1, 1, 1, 1))).asscalar() == value


@native
def test_only_the_weight_that_was_exported_before_init_loses_its_cache():
    lines = """
import gluon_mp
from mxnet import gluon, nd
from gluon_mp._native import program
layers = [gluon.nn.Conv2D(1, 1, in_channels=1, use_bias=False) for _ in range(2)]
for layer in layers:
    layer.initialize("ones")
alias = nd.from_dlpack(layers[0].weight.data().to_dlpack_for_write())
gluon_mp.amp.init("bfloat16")
for value in 1, 2, 3:
    alias[:] = value
    nd.waitall()
    print(*(layer(nd.ones((1, 1, 1, 1))).asnumpy().item() for layer in layers))
print(program.core().gmp_weight_casts())
"""
    found = subprocess.check_output([sys.executable, "-c", lines], text=True, timeout=120)
    assert list(map(float, found.split())) == [1, 1, 2, 1, 3, 1, 4]
