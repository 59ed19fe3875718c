"""In inference, the native core's screen decides whether the guard's exact test has to run."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from mxnet.gluon import nn, rnn

from gluon_mp import amp
from gluon_mp._native import program
from gluon_mp._runtime.launch.guard import extra_pass, weight_status
from gluon_mp._runtime.scope import active_policy
from tests.runtime.launch.test_guard import normal, with_bias
from tests.support import Model, floats, initialize, sequence

pytestmark = [
    pytest.mark.filterwarnings("ignore:gluon_mp. keeping"),
    pytest.mark.skipif(not program.core(), reason="the screen is part of the native core"),
]


@pytest.fixture
def exact_tests(monkeypatch):
    """A list that grows each time the guard runs its exact test."""
    found, take = [], extra_pass._take_samples
    monkeypatch.setattr(extra_pass, "_take_samples", lambda *args: found.append(1) or take(*args))
    return found


@pytest.mark.real_sizes
def test_an_ordinary_model_runs_only_once_and_gives_the_same_result(hybrid, exact_tests):
    net, x = gluon.model_zoo.vision.get_model("mobilenetv2_0.25"), normal((1, 3, 96, 96))
    net.initialize(mx.init.Xavier())
    net(x)
    net.hybridize(hybrid)
    amp.init("bfloat16", layout_optimization=True)
    before = program.core().gmp_weight_casts()
    with program.timed_layers() as timings:
        first = floats(net(x))
    np.testing.assert_array_equal(first, floats(net(x)))
    layers = len(net.collect_params(".*weight").keys())
    assert sum(run.op == "convolution" for runs in timings.values() for run in runs) == layers
    assert not exact_tests and program.core().gmp_weight_casts() - before == layers


def test_a_screened_pass_leaves_the_random_state_alone(exact_tests):
    def forward(F, x, first, last):
        return last(F.Dropout(first(x), 0.5, mode="always") + F.random.normal(shape=(8, 16)))

    x = normal((8, 8))
    net = initialize(Model(forward, nn.Dense(16), nn.Dense(4)), x)
    results = []
    for guard in True, False:
        amp.init("bfloat16", guard=guard)
        net.hybridize(static_alloc=True)
        mx.random.seed(1)
        results.append([floats(net(x)) for _ in range(2)])
        amp.reset()
    np.testing.assert_array_equal(*results)
    assert not exact_tests


def as_sequence(layer, scale):
    """A Block that runs an RNN with weights of this scale over the rows of a matrix."""
    layer.initialize(mx.init.Uniform(scale / 4))
    return Model(lambda F, x, inner: inner(x.expand_dims(1)).squeeze(1), layer)


@pytest.mark.parametrize("kind", ["LSTM", "InstanceNorm"])
def test_an_ordinary_rnn_or_instance_norm_needs_no_exact_test(kind, exact_tests):
    x = normal((9, 1, 32) if kind == "LSTM" else (1, 3, 16, 16))
    body = [rnn.LSTM(32)] if kind == "LSTM" else [nn.Conv2D(8, 3), nn.InstanceNorm()]
    net = initialize(sequence(*body, nn.Dense(16)), x)
    assert not kept_when_serving(net, x, "bfloat16") and not exact_tests


@pytest.mark.parametrize("is_normalised", [False, True])
def test_a_result_that_hardly_varies_matters_only_before_a_normalisation(
    is_normalised, exact_tests
):
    x, layer = normal((1, 3, 16, 16)), nn.Conv2D(8, 1)
    norm = [nn.Activation("relu"), nn.InstanceNorm()] * is_normalised
    net = sequence(with_bias(nn.Conv2D(8, 1), 40), layer, *norm)
    net.initialize(mx.init.Xavier())
    net(x)
    layer.weight.set_data(nd.abs(layer.weight.data()))
    assert bool(kept_when_serving(net, x, "bfloat16")) == bool(exact_tests) == is_normalised


def stock_difference(F, x, first, second):
    """The gather leaves the native core, so a stock operator subtracts."""
    rows = F.arange(8)
    return F.broadcast_sub(F.take(first(x), rows), F.take(second(x), rows).mean(0, keepdims=True))


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("reader", ["subtract", "sin"])
def test_a_stock_reader_needs_the_exact_test_only_after_an_offset(reader, offset, exact_tests):
    forward = {"subtract": stock_difference, "sin": lambda F, x, a, b: F.sin(a(x)) + b(x)}[reader]
    x = normal((8, 8))
    net = Model(forward, *(with_bias(nn.Dense(16), offset) for _ in range(2)))
    net.initialize(mx.init.Xavier())
    expected = floats(net(x))
    assert bool(kept_when_serving(net, x, "bfloat16")) == bool(exact_tests) == bool(offset)
    amp.init("bfloat16", layout_optimization=True)
    assert np.abs(floats(net(x)) - expected).max() < 0.02 * max(1, np.abs(expected).max())


SUMS = {
    "gap": lambda F, x, offset: F.broadcast_sub(x, F.max(x, 1, keepdims=True)),
    "reversed": lambda F, x, offset: offset - x,
    "added": lambda F, x, offset: x + -F.reverse(x, axis=1),
    "scaled": lambda F, x, offset: x * 8 - offset * 8,
}


def random_model(rng):
    """A short chain of layers with offsets, scales and cancelling terms of random sizes."""

    def size():
        return float(10 ** rng.uniform(0, 3.5)) * (rng.random() < 0.3)

    is_image, offset = rng.random() < 0.6, size()
    shape = (int(rng.choice([1, 3, 16])), 8, *((6, 6) if is_image else ()))
    scale = 10 ** rng.choice([0, 0, 0, 0, -7, 4.5])
    x = nd.array(scale * (rng.normal(offset, 1, shape)))
    layers, h = [], x
    for _ in range(rng.integers(1, 4)):
        groups, bias = int(rng.choice([1, 1, 8])), size()
        layer = nn.Conv2D(8, 3, groups=groups) if h.ndim == 4 and h.shape[2] > 2 else nn.Dense(8)
        if h.ndim == 2 and rng.random() < 0.4:
            layer = as_sequence(rng.choice([rnn.LSTM, rnn.GRU])(8), 10 ** rng.uniform(0, 2))
            layers, h = [*layers, layer], layer(h)
            continue
        with_bias(layer, bias).initialize(mx.init.Xavier())
        y = layer(h)
        mean = y.mean(1, exclude=True)
        after = rng.choice(["norm", "norm", "cancel", "subtract", "instance", "sin", "relu", *SUMS])
        step = nn.Activation("relu")
        if after == "norm":
            step = nn.BatchNorm(in_channels=8)
            step.initialize()
            step.running_mean.set_data(mean)
        elif after == "cancel":
            layer.bias.set_data(layer.bias.data() - mean + nd.array(rng.normal(size=8)))
        elif after == "subtract":
            step = nn.HybridLambda(lambda F, x, bias=bias: x - bias)
        elif after in SUMS:
            step = nn.HybridLambda(lambda F, x, add=SUMS[after], bias=bias: add(F, x, bias))
        elif after == "instance" and y.ndim == 4:
            step = nn.InstanceNorm()
            step.initialize()
        elif after == "sin":
            step = nn.HybridLambda("sin")
        layers += [layer, step]
        h = step(layer(h))
    last = nn.Dense(4)
    last.initialize(mx.init.Xavier())
    last(h)
    return sequence(*layers, last), x


def kept_when_serving(net, x, dtype):
    weight_status.restore({param: name for name, param in net.collect_params().items()}, {})
    amp.init(dtype, layout_optimization=True)
    net.hybridize()
    floats(net(x))
    kept = weight_status.guarded_in(net, active_policy())
    amp.reset()
    return kept


def test_the_screen_passes_no_model_in_which_the_exact_test_keeps_a_layer(
    dtype, exact_tests, monkeypatch
):
    models, passed, fragile = 60, 0, 0
    for seed in range(models):
        mx.random.seed(seed)
        net, x = random_model(np.random.default_rng(seed))
        exact_tests.clear()
        fragile += bool(kept_when_serving(net, x, dtype))
        if not exact_tests:
            passed += 1
            with monkeypatch.context() as patch:
                patch.setattr(extra_pass, "_passes_screen", lambda *args: False)
                assert not kept_when_serving(net, x, dtype), f"seed {seed}"
    assert min(passed, fragile) > models / 10
