"""The kernels for narrow layers, the conversions folded into them, and the choice among them."""

import random

import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native import loader, program
from tests.support import (
    Model,
    assert_close,
    error,
    exact,
    floats,
    half,
    initialize,
    step,
    under_amp,
)


def random_convolution(rng, is_lopsided):
    """Returns a convolution with few channels per group, and its input's shape.

    A lopsided one has many on one side, like an encoder's first layer or a decoder's last.
    """
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 5])
    transposed = rank < 3 and rng.random() < 0.3

    def each(*choices):
        return np.array([rng.choice(choices) for _ in range(rank)])

    kernel = each(1, 2, 3) if rank == 3 else each(1, 2, 3, 4, 7)
    dilation = each(1) if transposed else each(1, 1, 2, 3)
    padding = np.minimum(each(0, 0, 1, 3), (kernel - 1) // 2 if transposed else kernel - 1)
    # The longest sizes need several tiles, and the shortest leave a single output.
    extra = [each(1, 2, 37, 2500), each(1, 2, 9, 53), each(1, 2, 7)][rank - 1]
    inputs = [19, 45] if transposed and is_lopsided else [1, 3, 8]
    layer = getattr(nn, f"Conv{rank}D{'Transpose' * transposed}")(
        groups * rng.choice([1, 2, 7] if transposed or not is_lopsided else [19, 45]),
        kernel.tolist(),
        each(1, 1, 2, 3).tolist(),
        padding.tolist(),
        dilation=dilation.tolist(),
        groups=groups,
        in_channels=(channels := groups * rng.choice(inputs)),
    )
    return layer, (rng.choice([2, 5]), channels, *((kernel - 1) * dilation + extra).tolist())


def placed(layer, input_is_hidden, output):
    """`layer` with a float32, a rounded or a channels-last output; and likewise its input."""

    def channels_last(F, x, rank):
        return F.Pooling(half(F, x), kernel=(1,) * rank, pool_type="avg")

    def forward(F, x, inner):
        rank = len(inner.weight.shape) - 2
        y = inner(channels_last(F, x, rank) if input_is_hidden else x)
        if output == "float32":
            return y
        return half(F, y) if output == "rounded" else channels_last(F, y, rank)

    return Model(forward, layer)


def in_numpy(layer, x, dy):
    """A convolution's output and gradients in float64. Stock fails on some shapes with AVX2."""
    o, is_transposed = layer._kwargs, "Transpose" in type(layer).__name__
    w, bias = (floats(p.data()).astype("float64") for p in (layer.weight, layer.bias))
    # A transposed convolution is the input gradient of an ordinary one, from `dy` to `x`.
    image, heads = (dy, x) if is_transposed else (x, dy)
    padded = np.pad(image, [(0, 0), (0, 0), *((p, p) for p in o["pad"])])
    padded, grouped = (a.reshape(len(a), o["num_group"], -1, *a.shape[2:]) for a in (padded, heads))
    w = w.reshape(o["num_group"], -1, *w.shape[1:])
    forward, backward, dw = np.zeros(grouped.shape), np.zeros(padded.shape), np.zeros(w.shape)
    pixels = "xyz"[: len(o["kernel"])]
    for tap in np.ndindex(*o["kernel"]):
        axes = zip(tap, o["dilate"], o["stride"], heads.shape[2:], strict=True)
        window, at = (..., *(slice(k * d, k * d + n * s, s) for k, d, s, n in axes)), (..., *tap)
        forward += np.einsum("goi,ngi...->ngo...", w[at], padded[window])
        backward[window] += np.einsum("goi,ngo...->ngi...", w[at], grouped)
        dw[at] = np.einsum(f"ngo{pixels},ngi{pixels}->goi", grouped, padded[window], dtype=float)
    inside = (..., *(slice(p, p + n) for p, n in zip(o["pad"], image.shape[2:], strict=True)))
    forward, backward = forward.reshape(heads.shape), backward[inside].reshape(image.shape)
    y, dx = (backward, forward) if is_transposed else (forward, backward)
    return {
        "output": y + bias.reshape(-1, *[1] * len(pixels)),
        "input": dx,
        "weight": dw.reshape(layer.weight.shape),
        "bias": dy.sum((0, *range(2, dy.ndim)), dtype=float),
    }


def kernels_of(timings):
    return {run.kernel for runs in timings.values() for run in runs} - {""}


@pytest.mark.parametrize("engine", ["planar", "default"])
@pytest.mark.parametrize("seed", range(64))
def test_generated_convolutions_match_numpy(seed, engine, monkeypatch):
    monkeypatch.setenv("GLUON_MP_ENGINE", engine)
    rng = random.Random(seed)
    layer, shape = random_convolution(rng, is_lopsided=seed >= 48)
    input_is_hidden, output = (
        rng.random() < 0.5,
        rng.choice(["float32", "rounded", "channels-last"]),
    )
    # A frozen convolution of the model's input would stay in float32 if its output did.
    is_frozen = seed % 4 in (1, 2)
    net = placed(layer, input_is_hidden, "rounded" if is_frozen and output == "float32" else output)
    x, dtype = exact(shape), ("bfloat16", "float16")[seed // 8 % 2]
    layer.initialize()
    for i, param in enumerate((layer.weight, layer.bias), 1):
        param.set_data(exact(param.shape, i, 0.25))
    # Each gradient alone and then all three, written and added.
    request = ("write", "add")[seed // 4 % 2]
    wanted = [name for i, name in enumerate(["weight", "bias", "input"]) if seed % 4 in (i, 3)]
    params = {"weight": layer.weight, "bias": layer.bias}
    for name, param in params.items():
        param.grad_req = request if name in wanted else "null"
    if "input" in wanted:
        x.attach_grad(request)
    amp.init(dtype, layout_optimization=True)
    net.hybridize()
    heads = []
    with program.timed_layers() as timings:
        for i in range(2):
            with autograd.record():
                y = net(x)
            heads.append(exact(y.shape, 10 + i))
            y.backward(heads[-1])
    gradients = {name: params[name].grad() if name in params else x.grad for name in wanted}
    actual = {name: floats(array) for name, array in {"output": y, **gradients}.items()}
    expected = in_numpy(
        layer, floats(x), sum(map(floats, heads if request == "add" else heads[1:]))
    )
    assert_close(actual, {name: expected[name] for name in actual}, dtype, roundings=1)
    assert kernels_of(timings) == {"planar"} if engine == "planar" else kernels_of(timings)


#: A layer, its input's shape, and a kernel that it must use on a CPU with AVX2 or better.
CHOICES = {
    "one channel": (lambda: nn.Conv2D(6, 5, padding=2), (8, 1, 28, 28), "planar"),
    "a sentence": (lambda: nn.Conv2D(20, (4, 300)), (4, 1, 40, 300), "planar"),
    "small groups": (lambda: nn.Conv2D(21, 1, groups=7), (2, 7, 40, 40), "planar"),
    "to an image": (lambda: nn.Conv2DTranspose(3, 4, 2, 1), (2, 32, 32, 32), "planar"),
    "the whole input": (lambda: nn.Conv1D(6, 90, groups=2), (5, 4, 90), "gemm"),
    "from one pixel": (lambda: nn.Conv2DTranspose(5, 4), (3, 7, 1, 1), "gemm"),
    "few units": (lambda: nn.Dense(3), (37, 301), "dots"),
    "some units": (lambda: nn.Dense(13), (37, 301), "gemm"),
}


@pytest.mark.parametrize("case", CHOICES)
def test_a_narrow_layer_gets_its_kernel_and_says_why(case, dtype, monkeypatch):
    monkeypatch.delenv("GLUON_MP_ENGINE", raising=False)
    make, shape, kernel = CHOICES[case]
    net, x = make(), exact(shape)
    expected = step(initialize(net, x), [x])
    amp.init(dtype, layout_optimization=True, guard=False)  # its extra pass has other layers
    net.hybridize()
    with program.timed_layers() as timings:
        assert_close(step(net, [x]), expected, dtype, roundings=1)
    runs = [run for runs in timings.values() for run in runs]
    assert {run.op for run in runs} <= {"convolution", "dense"}, "a conversion was not folded"
    if loader.instruction_set() != "sse2":
        assert any(run.kernel == kernel and run.reason for run in runs)


@pytest.mark.parametrize("hybrid", [True, False])
def test_explain_says_why_a_kernel_was_chosen(hybrid, monkeypatch):
    monkeypatch.delenv("GLUON_MP_ENGINE", raising=False)
    net, x = nn.Conv2D(20, (40, 300)), exact((16, 1, 40, 300))
    net.initialize()
    net.hybridize(hybrid)
    report = amp.explain(net, x)
    (choices,) = [layer.choices for layer in report.layers if layer.choices]
    assert list(choices) == ["forward", "backward"]
    assert "forward: gemm, because its kernel covers the whole input" in str(report)


def test_onednn_takes_a_pass_that_our_kernels_would_lose(monkeypatch):
    if loader.instruction_set() != "avx512_core":
        pytest.skip("which shapes lose depends on the CPU")
    monkeypatch.delenv("GLUON_MP_ENGINE", raising=False)
    net, x = placed(nn.Conv2D(128, 7, padding=3, groups=8), True, "rounded"), exact((16, 128, 7, 7))
    expected = step(initialize(net, x), [x])
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize()
    with program.timed_layers() as timings:
        assert_close(step(net, [x]), expected, "bfloat16", roundings=1)
    reasons = {run.kernel: run.reason for runs in timings.values() for run in runs}
    assert "slower" in reasons["onednn-fp32"]


@pytest.mark.parametrize("case", [*CHOICES, "many units"])
def test_a_folded_conversion_still_rounds(case, dtype, monkeypatch):
    make, shape, _ = CHOICES.get(case, (lambda: nn.Dense(300), (20, 70), ""))
    net = make()
    x = nd.array(np.random.default_rng(0).standard_normal(shape))  # not exact in 16 bits
    native = under_amp(initialize(net, x), [x], dtype)
    monkeypatch.setenv("GLUON_MP_NATIVE", "0")
    # Leaving out one rounding would make a difference of about 0.4 roundings.
    assert_close(native, under_amp(net, [x], dtype), dtype, roundings=0.1)


@pytest.mark.parametrize("hidden", [False, True])
def test_the_planar_kernel_keeps_a_nan_in_its_windows(hidden, monkeypatch):
    monkeypatch.setenv("GLUON_MP_ENGINE", "planar")
    net = placed(nn.Conv2D(4, 3, (1, 2), 1, groups=2), hidden, "float32")
    x = exact((3, 4, 9, 11))
    initialize(net, x)
    x[1, 2, 8, 10] = x[0, 0, 0, 0] = np.nan
    expected = np.zeros((3, 4, 9, 6), bool)
    expected[1, 2:, 7:, 5] = expected[0, :2, :2, 0] = True
    amp.init("bfloat16", layout_optimization=True, guard=False)
    net.hybridize()
    assert np.array_equal(np.isnan(floats(net(x))), expected)


@pytest.mark.parametrize("channels", range(2, 10))
def test_few_channels_are_transposed_exactly(channels, dtype):
    net = Model(lambda F, x, y: [half(F, z).swapaxes(1, 2) for z in (x, y)])
    inputs = [exact((2, channels, 300)), exact((2, 275, channels), 1)]
    assert_close(under_amp(net, inputs, dtype), step(net, inputs), dtype, roundings=0)


@pytest.mark.parametrize(
    "kernel, stride, pad, dilation", [(1, 2, 0, 1), (2, 3, 1, 1), (2, 4, 3, 2), (1, 3, 2, 1)]
)
@pytest.mark.parametrize("rank", [2, 3])
def test_the_planar_kernel_skips_only_rows_that_no_window_reads(
    rank, kernel, stride, pad, dilation, monkeypatch
):
    monkeypatch.setenv("GLUON_MP_ENGINE", "planar")
    kind = nn.Conv2D if rank == 2 else nn.Conv3D
    layer = kind(3, kernel, stride, pad, dilation, in_channels=2)
    x = exact((2, 2, *(7, 70, 41)[-rank:]))
    layer.initialize()
    layer.weight.set_data(exact(layer.weight.shape, 1))
    amp.init("bfloat16", layout_optimization=True)
    layer.hybridize()
    with autograd.record():
        y = layer(x)
    y.backward(dy := exact(y.shape, 2))
    expected = in_numpy(layer, floats(x), floats(dy))
    assert error(floats(y), expected["output"]) < 1e-5
    assert error(floats(layer.weight.grad()), expected["weight"]) < 1e-5
