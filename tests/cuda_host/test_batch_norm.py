"""Our channels-last BatchNorm, by numbers: the stand-in computes cuDNN's calls on the host.

Convolutions and transposes compute nothing there, so these models take NHWC data directly.
"""

import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native.cudnn import self_check
from tests.support import (
    Model,
    assert_close,
    error,
    exact,
    floats,
    half,
    initialize,
    sequence,
    step,
)

FORMS = {
    "none": lambda F, x, z, norm: half(F, norm(half(F, x))),
    "relu": lambda F, x, z, norm: half(F, F.relu(norm(half(F, x)))),
    "add_relu": lambda F, x, z, norm: half(F, F.relu(half(F, z) + norm(half(F, x)))),
}
SHAPE, MOMENTUM = (3, 5, 6, 8), 0.75


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    """Each test runs the self-check anew. Fusion is off, as fused kernels compute nothing here."""
    monkeypatch.setenv("MXNET_USE_FUSION", "0")
    yield
    self_check.refusal.cache_clear()
    self_check._disagreement.cache_clear()


def gradients_of_two_passes(form, device, request, scale=True, **flags):
    norm = nn.BatchNorm(axis=3, momentum=MOMENTUM, epsilon=0.1, scale=scale, prefix="norm_")
    x, z = exact(SHAPE, 1) * 2 + 1, exact(SHAPE, 2)
    initialize(norm, x).collect_params().reset_ctx(device)
    for param in (norm.gamma, norm.beta):
        param.grad_req = request
    inputs = [value.as_in_context(device) for value in (x, z)][: 1 + (form == "add_relu")]
    if device != mx.cpu():
        amp.init("float16", layout_optimization=True, loss_scale=1, guard=False)
        inputs = [value.astype("float16") for value in inputs]
    net = Model(lambda F, x, *rest: FORMS[form](F, x, rest[0], rest[-1]), norm)
    net.hybridize(**flags)
    for value in inputs:
        value.attach_grad("write" if request == "null" else request)
    for seed in (3, 4):
        with autograd.record():
            y = net(*inputs)
        y.backward(exact(SHAPE, seed).as_in_context(device))
    found = {"output": y} | {f"input {i}": value.grad for i, value in enumerate(inputs)}
    for name, param in norm.collect_params().items():
        if param.grad_req != "null":
            found[name] = param.grad()
    nd.waitall()
    found |= {"mean": norm.running_mean.data(), "variance": norm.running_var.data()}
    return {name: floats(array) for name, array in found.items()}


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}])
@pytest.mark.parametrize("request_", ["write", "add", "null"])
@pytest.mark.parametrize("form", FORMS)
def test_it_agrees_with_float32_on_the_cpu(log, form, request_, flags):
    expected = gradients_of_two_passes(form, mx.cpu(), request_)
    # On a GPU the running variance is unbiased, in stock MXNet too.
    variance = floats(exact(SHAPE, 1) * 2).var((0, 1, 2))
    expected["variance"] += (1 - MOMENTUM**2) * variance / (np.prod(SHAPE[:3]) - 1)
    self_check.refusal(mx.gpu(1), form, SHAPE)
    log.take()
    actual = gradients_of_two_passes(form, mx.gpu(1), request_, **flags)
    errors = {name: error(actual[name], values) for name, values in expected.items()}
    assert max(errors.values()) < 0.001, errors
    calls = log.take().having("BatchNormalization")
    assert len(calls) == len(calls.on(1).having(f"Ex {list(FORMS).index(form)}")) == 4


def test_a_fixed_gamma_is_one():
    expected = gradients_of_two_passes("relu", mx.cpu(), "write", scale=False)
    actual = gradients_of_two_passes("relu", mx.gpu(), "write", scale=False)
    assert all(error(actual[name], expected[name]) < 0.001 for name in ("output", "input 0"))


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_with_fixed_statistics_it_agrees_with_float32_on_the_cpu(log, is_frozen, flags):
    """In inference, and in the frozen part of a model whose other part trains."""
    frozen, trained = nn.BatchNorm(3, epsilon=0.1, use_global_stats=is_frozen), nn.BatchNorm(3)
    net = Model(lambda F, x, a, b: half(F, b(half(F, a(half(F, x))))), frozen, trained)
    x = exact((3, 5, 6, 12)) * 2 + 1
    initialize(net, x)
    frozen.collect_params().setattr("grad_req", "null")

    def run():
        if is_frozen:
            found = step(net, [x], input_gradients=False)
            return {name: y for name, y in found.items() if name != trained.running_var.name}
        return {"output": floats(net(x)), "mean": floats(frozen.running_mean.data())}

    expected = run()
    amp.init("float16", layout_optimization=True, loss_scale=1, guard=False)
    net.collect_params().reset_ctx(mx.gpu())
    net.hybridize(**flags)
    x = x.as_in_context(mx.gpu()).astype("float16")
    with mx.gpu():
        run()
        log.take()
        assert_close(run(), expected, "float16")
    assert len(log.take().having("Inference NHWC")) == (1 if is_frozen else 2)


@pytest.mark.parametrize("fault", ["declines", "output"])
def test_a_faulty_cudnn_leaves_inference_to_stocks_batch_norm(log, monkeypatch, fault):
    monkeypatch.setenv("CUDA_STAND_IN_FAULT", fault)
    amp.init("float16", layout_optimization=True, guard=False)
    net = sequence(nn.Conv2D(8, 3, activation="relu"), nn.BatchNorm(), nn.Conv2D(8, 1), nn.Dense(2))
    net.initialize(ctx=mx.gpu())
    net.hybridize()
    with pytest.warns(UserWarning, match="channels-first.*(NOT_SUPPORTED|output differs)"):
        net(nd.ones((2, 8, 6, 6), mx.gpu()))
    log.take()
    net(nd.ones((2, 8, 6, 6), mx.gpu()))
    assert [line.split()[-1] for line in log.take().having("BatchNorm")] == ["NCHW"]


def residual_net():
    def block(F, x, first, second):
        h = first(x)
        return F.relu(h + second(h))

    first = sequence(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Activation("relu"))
    second = sequence(nn.Conv2D(8, 3, padding=1), nn.BatchNorm())
    net = sequence(Model(block, first, second), nn.Dense(2))
    net.initialize(ctx=mx.gpu())
    net.hybridize()
    amp.init("float16", layout_optimization=True, guard=False)
    return net


def layouts_of_a_step(net, log, batch):
    """The layouts of the convolutions in the second of two steps, and the warnings of both."""
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        for _ in range(2):
            log.take()
            with autograd.record():
                y = net(nd.ones((batch, 8, 6, 6), mx.gpu()))
            y.backward()
            trainer.step(batch)
    layouts = [line.split()[2] for line in log.take().having("ConvolutionForward")]
    return layouts, [str(x.message) for x in given if "gluon_mp" in str(x.message)]


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("declines", "ForwardTrainingEx returned CUDNN_STATUS_NOT_SUPPORTED"),
        ("output", "its output differs from stock BatchNorm's by 10.0%"),
        ("statistics", "its running variance differs"),
        ("gradient", "its gradient of the data differs"),
        ("hides_overflow", "it turns an overflow into a finite gradient"),
        ("spends_reserve", "its gradient of the data differs"),
    ],
)
def test_a_faulty_cudnn_leaves_the_graph_channels_first(log, monkeypatch, fault, reason):
    monkeypatch.setenv("CUDA_STAND_IN_FAULT", fault)
    layouts, (line,) = layouts_of_a_step(residual_net(), log, 2)
    assert layouts == ["NCHW"] * 2 and reason in line and "\n" not in line


def test_each_new_size_is_tried_before_a_model_runs_on_it(log, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_FAULT", "declines_large")
    net = residual_net()
    assert layouts_of_a_step(net, log, 2) == (["NHWC"] * 2, [])
    layouts, (line,) = layouts_of_a_step(net, log, 32)
    assert layouts == ["NCHW"] * 2 and "BackwardEx returned CUDNN_STATUS_NOT_SUPPORTED" in line
    assert layouts_of_a_step(net, log, 4) == (["NHWC"] * 2, [])
