"""A short graph that would be slower in 16 bits runs on stock's float32 kernels."""

import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native import program
from gluon_mp._ops.dtype_rules import SLOWER
from gluon_mp._runtime.frontends.eager import trace
from tests.support import assert_close, exact, floats, initialize, step

pytestmark = [
    pytest.mark.real_sizes,
    pytest.mark.skipif(not program.core(), reason="the floor compares the native core with stock"),
]
#: Stock runs this layer as one matmul that is bound by memory, and ours adds two roundings.
LARGE, TINY = (8, 30, 1000), (1, 30, 4)


def pointwise():
    return initialize(nn.Conv1D(2, 1), exact(TINY))


def runs_natively(net, x):
    with program.timed_layers() as layers:
        net(x)
    return bool(layers)


def test_stock_runs_a_layer_that_would_lose_and_gives_its_gradients(hybrid):
    net, x = pointwise(), exact(LARGE) / 3
    expected = step(net, [x])
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize(hybrid)
    with program.timed_layers() as layers:
        for _ in range(4):
            assert_close(step(net, [x]), expected, "bfloat16", roundings=0.001)
    assert not layers


def test_the_choice_follows_each_calls_shape_and_a_result_repeats(hybrid):
    net, large, tiny = pointwise(), exact(LARGE) / 3, exact(TINY) / 3
    amp.init("bfloat16")
    net.hybridize(hybrid)
    first = floats(net(large))
    for x in [large] * 3 + [tiny] * 3 + [large]:
        assert runs_natively(net, x) == (x is tiny)
    np.testing.assert_array_equal(floats(net(large)), first)


def test_an_eager_layer_is_deferred_only_once(monkeypatch):
    net, x = pointwise(), exact(LARGE)
    amp.init("bfloat16")
    net(x)
    monkeypatch.setattr(trace, "defer", None)
    assert net(x).shape == (8, 2, 1000)


def test_a_layer_that_gains_stays_in_16_bits(hybrid):
    # Stock has no direct kernel for six channels, and unfolds each image.
    x = exact((16, 6, 64, 64))
    net = initialize(nn.Conv2D(6, 5), x[:1])
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize(hybrid)
    assert runs_natively(net, x)


@pytest.mark.parametrize(
    "settings", [{"target_dtype": "float16"}, {"target_precision_ops": ["Convolution"]}]
)
def test_float16_and_listed_operators_stay_in_16_bits(settings, hybrid):
    net = pointwise()
    amp.init(**{"target_dtype": "bfloat16"} | settings)
    net.hybridize(hybrid)
    assert runs_natively(net, exact(LARGE))


def test_explain_gives_the_reason(hybrid):
    net = pointwise()
    amp.init("bfloat16")
    net.hybridize(hybrid)
    net(exact(LARGE))
    assert SLOWER in " ".join(str(amp.explain(net, exact(LARGE))).split())


def test_the_guard_still_judges_a_layer_that_first_ran_in_float32():
    net = pointwise()
    amp.init("bfloat16")
    net.hybridize()
    net(exact(LARGE))
    with pytest.warns(UserWarning, match="keeping"):
        net(nd.random.normal(1000, 1, (4, 30, 16)))


def test_a_transposed_convolution_is_never_left_to_stock(hybrid):
    # With oneDNN, stock crashes in this backward pass.
    net = nn.Conv2DTranspose(32, 3, 1, 1, in_channels=32)
    net.initialize()
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize(hybrid)
    with autograd.record():
        outputs = [net(nd.ones((batch, 32, 8, 8))) for batch in (1, 2)]
    with program.timed_layers() as layers:
        autograd.backward(outputs)
    assert layers and (floats(net.bias.grad()) == 3 * 64).all()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("inputs, outputs", [(3, 16), (8, 24), (16, 16), (5, 7)])
def test_weights_can_be_loaded_after_inference(rank, inputs, outputs, hybrid, tmp_path):
    net = getattr(nn, f"Conv{rank}D")(outputs, 3, in_channels=inputs)
    net.initialize()
    net.save_parameters(str(tmp_path / "net"))
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize(hybrid)
    x = exact((16, inputs, *[round(1000 ** (1 / rank))] * rank))
    first, *_ = (floats(net(x)) for _ in range(3))
    net.load_parameters(str(tmp_path / "net"))
    np.testing.assert_array_equal(floats(net(x)), first)
