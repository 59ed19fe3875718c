"""A repeated call runs no Python for each parameter, and still sees every change."""

import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native import loader
from tests.support import Model, assert_close, exact, floats, initialize, sequence

X = (4, 8)


def stack(depth):
    layers = [x for _ in range(depth) for x in (nn.Dense(8, use_bias=False), nn.BatchNorm())]
    return initialize(sequence(*layers), exact(X))


def python_lines(function):
    """How many lines of Python a call runs, once the guard has stopped checking each call."""
    for _ in range(35):
        function()
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


def serving(depth):
    net, x = stack(depth), exact(X)
    net.hybridize()
    return lambda: net(x)


def training(depth, optimizer="sgd", full=False):
    net, x = stack(depth), exact(X)
    amp.prepare(net)
    net.hybridize()
    schedule = mx.lr_scheduler.FactorScheduler(100, base_lr=1e-3)
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"lr_scheduler": schedule})
    if full:
        amp.init_trainer(trainer)

    def step():
        data = x.copy()
        data.attach_grad()
        with autograd.record():
            y = net(data)
        y.backward()
        assert trainer.step(1)

    return step


def module(depth):
    executor = stack(depth)(mx.sym.var("data")).simple_bind(mx.cpu(), data=X)
    for seed, array in enumerate(executor.arg_arrays):
        array[:] = exact(array.shape, seed)
    head = exact(X)
    return lambda: (executor.forward(is_train=True), executor.backward(head))


@pytest.mark.skipif(bool(loader.absence()), reason="no native core")
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "program", [serving, training, lambda depth: training(depth, "adam", True), module]
)
def test_python_does_no_more_for_more_parameters(program, level):
    amp.init("bfloat16", opt_level=level)
    # The deeper model has 60 more parameters. The slack is for the garbage collector's callbacks.
    assert python_lines(program(14)) < python_lines(program(2)) + 30


def whole(shape, seed=0):
    """Small integers, whose sums of products 16 bits hold exactly."""
    return nd.round(exact(shape, seed))


def recorded_write(net):
    source = whole((8,), 3)
    source.attach_grad()
    with autograd.record():
        nd.elemwise_add(source, source, out=net[0].bias.data())
    return source


CHANGES = {
    "a write": lambda net: net[0].weight.data().__imul__(2),
    "new arrays": lambda net: net.initialize(mx.init.Constant(0.25), force_reinit=True),
    "an array put in by hand": lambda net: net[0].bias._data.__setitem__(0, whole((8,), 4)),
    "a data method": lambda net: setattr(net[0].bias, "data", lambda ctx=None: whole((8,), 4)),
    "frozen": lambda net: setattr(net[0].weight, "grad_req", "null"),
    "thawed": lambda net: setattr(net[0].bias, "grad_req", "write"),
    "adding": lambda net: setattr(net[0].weight, "grad_req", "add"),
    "attach_grad": lambda net: net[0].weight.data().attach_grad("add"),
    "a recorded write to a frozen parameter": recorded_write,
    "another device": lambda net: net.collect_params().reset_ctx(mx.cpu(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_repeated_calls_acts_as_in_stock(change, lowering):
    def program():
        net = initialize(sequence(nn.Dense(8), nn.Dense(3)), exact(X))
        for seed, param in enumerate(net.collect_params().values()):
            param.set_data(whole(param.shape, seed))
        net[0].bias.grad_req = "null"
        net.hybridize()
        extra = None
        for call in range(6):
            extra = CHANGES[change](net) if call == 4 else extra
            device = net[1].weight.list_ctx()[0]
            with autograd.record():
                y = net(whole(X, call).as_in_context(device))
            y.backward(whole(y.shape).as_in_context(device))
        arrays = [p.data() for p in net.collect_params().values()] + [extra]
        grads = [getattr(x, "grad", None) for x in arrays]
        return {i: floats(x) for i, x in enumerate([y, *grads]) if x is not None}

    expected = program()
    amp.init("bfloat16")
    assert_close(program(), expected, "bfloat16", roundings=0)


def test_scopes_apply_to_a_repeated_call():
    net, x = initialize(nn.Dense(8), exact(X)), exact(X) / 3
    net.hybridize()
    unrounded = floats(net(x))
    amp.init("bfloat16")
    for _ in range(4):
        assert (floats(net(x)) != unrounded).any()
        with amp.autocast(False):
            np.testing.assert_allclose(floats(net(x)), unrounded, rtol=1e-5, atol=1e-6)
    amp.keep_fp32(net)
    np.testing.assert_allclose(floats(net(x)), unrounded, rtol=1e-5, atol=1e-6)


def test_a_repeated_call_takes_its_arguments_in_order_and_refuses_wrong_ones():
    layer = nn.Dense(8)
    net = Model(lambda F, a, b, dense: [dense(b) - a, (a * 2,)], layer)
    initialize(net, exact(X), exact(X))
    amp.init("bfloat16")
    net.hybridize()
    for seed in range(4):
        a, b = exact(X, seed), exact(X, seed + 9)
        y, (doubled,) = net(a, b)
        product = floats(b) @ floats(layer.weight.data()).T + floats(layer.bias.data())
        np.testing.assert_allclose(floats(y), product - floats(a), atol=1e-5)
        np.testing.assert_array_equal(floats(doubled), 2 * floats(a))
    with pytest.raises(ValueError, match="argument structure"):
        net(a, [b])
    with pytest.raises(mx.MXNetError):
        net(a, exact((4, 9)))[0].wait_to_read()


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_repeated_step_follows_every_setting_as_stock_does(optimizer):
    def program():
        params = [gluon.Parameter(f"w{i}", shape=5, init="ones") for i in range(3)]
        for param in params:
            param.initialize()
        settings = {"wd": 0.1, "momentum": 0.5} if optimizer == "sgd" else {"wd": 0.1}
        trainer = gluon.Trainer(params, optimizer, {"learning_rate": 0.1, **settings})
        states = trainer._updaters[0].states
        changes = [
            lambda: setattr(params[0], "lr_mult", 3),
            lambda: setattr(params[1], "wd_mult", 0),
            lambda: trainer.set_learning_rate(0.2),
            lambda: states.pop(1),
            lambda: states.update({0: states[2], 2: states[0]}),
            lambda: setattr(params[1], "grad_req", "null"),
            lambda: setattr(params[1], "grad_req", "write"),
            lambda: params[2].initialize(force_reinit=True),
        ]
        for step in range(3 * len(changes)):
            with autograd.record():
                loss = sum(param.data() * exact(5, step + i) for i, param in enumerate(params))
            loss.backward()
            trainer.step(2)
            if step % 3 == 1:
                changes[step // 3]()
        return [floats(param.data()) for param in params]

    expected = program()
    amp.init("bfloat16")
    np.testing.assert_allclose(program(), expected, rtol=1e-4, atol=1e-5)
