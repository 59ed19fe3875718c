"""Convolutions and matrix products on every engine, against fp32 and the portable lowering."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from gluon_mp._native import loader, program
from tests.support import (
    Model,
    assert_close,
    check,
    error,
    exact,
    floats,
    half,
    hidden,
    initialize,
    step,
    under_amp,
)

# The default depends on the CPU. With AVX512-BF16 it is one of the two bfloat16 engines.
BFLOAT16_ENGINES = (
    ["paired", "onednn-bf16"] if loader.instruction_set() == "avx512_bf16" else ["default"]
)
ENGINES = [os.environ.get("GLUON_MP_ENGINE"), *BFLOAT16_ENGINES, "widening", "onednn-fp32"]
ENGINES = list(dict.fromkeys(filter(None, ENGINES)))


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    monkeypatch.setenv("GLUON_MP_ENGINE", request.param)
    return request.param


CASES = {
    "pointwise": (lambda: nn.Conv2D(37, 1), (3, 19, 7, 5)),
    "pointwise, wide": (lambda: nn.Conv2D(530, 1, use_bias=False), (2, 300, 12, 11)),
    "pointwise, a long odd sum": (lambda: nn.Conv2D(70, 1), (1, 2701, 3, 3)),
    "3x3, few pixels": (lambda: nn.Conv2D(96, 3, padding=1), (1, 141, 7, 7)),
    "pointwise, strided": (lambda: nn.Conv2D(24, 1, 2), (2, 17, 7, 8)),
    "3x3, small": (lambda: nn.Conv2D(5, 3, padding=1), (1, 3, 3, 2)),
    "3x3, winograd": (lambda: nn.Conv2D(70, 3, padding=1), (5, 67, 27, 30)),
    "3x3, winograd, 4x4 tiles": (lambda: nn.Conv2D(130, 3, padding=1), (5, 141, 16, 12)),
    "3x3, winograd, 5x5 tiles": (lambda: nn.Conv2D(130, 3, padding=1), (5, 141, 14, 15)),
    "3x3, winograd, many tiles": (lambda: nn.Conv2D(31, 3, padding=1), (6, 30, 64, 64)),
    "3x3, winograd, no padding": (lambda: nn.Conv2D(32, 3), (2, 40, 14, 18)),
    "3x3, winograd, dilated": (lambda: nn.Conv2D(48, 3, padding=2, dilation=2), (2, 48, 15, 16)),
    "3x3, winograd, grouped": (lambda: nn.Conv2D(66, 3, padding=1, groups=2), (2, 70, 16, 16)),
    "mostly padding": (lambda: nn.Conv2D(20, 3, padding=4, dilation=4), (3, 18, 7, 4)),
    "mostly padding, strided": (lambda: nn.Conv2D(6, 3, 2, 3, 2, groups=2), (9, 36, 3, 4)),
    "first layer": (lambda: nn.Conv2D(20, 7, 2, 3), (2, 3, 23, 31)),
    "uneven": (lambda: nn.Conv2D(9, (2, 5), (3, 2), (1, 0), (2, 1)), (2, 11, 13, 14)),
    "grouped": (lambda: nn.Conv2D(63, 3, 2, 1, groups=3), (2, 57, 9, 9)),
    "narrow groups": (lambda: nn.Conv2D(32, 3, padding=1, groups=8), (2, 32, 12, 12)),
    "depth multiplier": (lambda: nn.Conv2D(12, 3, groups=6), (2, 6, 7, 7)),
    "depthwise": (lambda: nn.Conv2D(43, 3, padding=1, groups=43), (2, 43, 9, 17)),
    "depthwise, strided": (lambda: nn.Conv2D(16, 5, 2, 2, groups=16), (3, 16, 11, 26)),
    "depthwise, dilated": (lambda: nn.Conv2D(8, 3, 1, 4, 4, groups=8), (1, 8, 3, 3)),
    # Shapes that oneDNN accepts and gets wrong.
    "smaller than the kernel": (lambda: nn.Conv2D(59, 5, padding=2), (2, 64, 1, 1)),
    "smaller than the kernel, 3D": (lambda: nn.Conv3D(50, 3, padding=1), (2, 104, 2, 2, 2)),
    "padded past the kernel": (lambda: nn.Conv2D(40, (2, 1), (2, 3), 2), (4, 32, 3, 9)),
    "odd channels, long sum": (lambda: nn.Conv2D(63, 7, 2, 3), (4, 129, 10, 10)),
    "few channels, strided 1x1": (lambda: nn.Conv2D(39, 1, 2), (1, 3, 28, 28)),
    "few channels, dilated": (lambda: nn.Conv2D(16, 3, padding=4, dilation=4), (2, 24, 37, 37)),
    "strided and dilated": (lambda: nn.Conv2D(64, 2, (3, 2), (2, 0), (2, 1)), (3, 32, 24, 20)),
    "strided past the kernel": (lambda: nn.Conv2D(16, (2, 3), (3, 1), 1), (2, 184, 40, 10)),
    "patches": (lambda: nn.Conv2D(3, 2, 2), (4, 112, 28, 28)),
    "1D": (lambda: nn.Conv1D(10, 4, 2, 1), (3, 7, 21)),
    "3D": (lambda: nn.Conv3D(10, (3, 2, 3), (2, 1, 1), (1, 0, 1)), (2, 5, 6, 5, 7)),
    "3D, spatial": (lambda: nn.Conv3D(32, (1, 3, 3), padding=(0, 1, 1)), (2, 32, 3, 8, 8)),
    "transposed": (lambda: nn.Conv2DTranspose(9, 4, 2, 1), (2, 13, 5, 6)),
    "transposed, extra row": (
        lambda: nn.Conv2DTranspose(6, 3, 2, 1, 1, groups=2, in_channels=4),
        (2, 4, 5, 5),
    ),
    "transposed, cropped": (lambda: nn.Conv1DTranspose(5, 2, 3, 2), (2, 3, 6)),
    "transposed, winograd": (lambda: nn.Conv2DTranspose(40, 3, padding=1), (2, 32, 16, 16)),
    "dense": (lambda: nn.Dense(29), (5, 3, 7)),
    "dense, deep": (lambda: nn.Dense(7, use_bias=False), (3, 5000)),
    "dense, deep, many rows": (lambda: nn.Dense(7, use_bias=False), (19, 5000)),
    "dense, one row": (lambda: nn.Dense(1001, activation="relu"), (1, 203)),
    "dense, last axis": (lambda: nn.Dense(70, flatten=False), (9, 31, 45)),
    "dense, ReLU": (lambda: nn.Dense(33, activation="relu"), (17, 9)),
    "convolution, ReLU": (lambda: nn.Conv2D(11, 3, activation="relu"), (2, 4, 6, 6)),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_fp32(case, dtype, engine):
    make, shape = CASES[case]
    check(hidden(make()), [shape], dtype, roundings=1)


@pytest.mark.parametrize("case", CASES)
def test_inference_matches_fp32(case, dtype, engine):
    make, shape = CASES[case]
    net, x = hidden(make()), exact(shape)
    expected = step(initialize(net, x), [x])["output 0"]
    amp.init(dtype, layout_optimization=True)
    net.hybridize()
    assert_close({"y": floats(net(x))}, {"y": expected}, dtype, 1)


@pytest.mark.parametrize("case", CASES)
def test_a_last_layer_gives_its_float32_sums(case, engine):
    make, shape = CASES[case]
    net, x = make(), exact(shape)
    expected = step(initialize(net, x), [x])
    actual = under_amp(net, [x], "bfloat16")
    assert_close(actual, expected, "bfloat16", roundings=1)
    assert error(actual["output 0"], expected["output 0"]) < 2e-5


@pytest.mark.parametrize("case", CASES)
def test_matches_the_portable_lowering(case, dtype, monkeypatch):
    make, shape = CASES[case]
    net, x = hidden(make()), exact(shape)
    native = under_amp(initialize(net, x), [x], dtype)
    monkeypatch.setenv("GLUON_MP_NATIVE", "0")
    assert_close(native, under_amp(net, [x], dtype), dtype, roundings=0.25)


@pytest.mark.parametrize("case", [case for case in CASES if "winograd" in case])
def test_winograd_cases_reach_that_kernel(case, monkeypatch):
    if program.core().gmp_thread_count() > 3:
        pytest.skip("with many threads, direct sums are faster for images this small")
    monkeypatch.setenv("GLUON_MP_ENGINE", "widening")
    make, shape = CASES[case]
    net, x = hidden(make()), exact(shape)
    initialize(net, x)
    with program.timed_layers() as timings:
        under_amp(net, [x], "bfloat16")
    assert "winograd" in {run.kernel for runs in timings.values() for run in runs}


@pytest.mark.parametrize("case", ["pointwise", "transposed", "narrow groups", "dense"])
def test_the_chosen_engine_is_the_one_that_runs(case, engine):
    expected = {"widening": "gemm", "paired": "gemm-bf16"}.get(engine, engine)
    make, shape = CASES[case]
    net, x = hidden(make()), exact(shape)
    initialize(net, x)
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize()
    step(net, [x])  # the guard's pass needs float32 sums, which oneDNN's bfloat16 kernels lack
    with program.timed_layers() as timings:
        step(net, [x])
    kernels = {run.kernel for runs in timings.values() for run in runs} - {""}
    # By default each pass has its own kernel, which depends on the CPU and on the shape.
    usual = {"gemm", "gemm-bf16", "planar", "onednn-fp32", "onednn-bf16"}
    assert kernels and (kernels <= usual if engine == "default" else kernels == {expected})


@pytest.mark.parametrize(
    "case",
    ["pointwise", "3x3, winograd", "3x3, winograd, 5x5 tiles", "depthwise", "grouped", "dense"],
)
def test_weight_gradients_arrive_in_fp32(case, dtype, engine):
    make, shape = CASES[case]
    net, x = make(), exact(shape)
    expected = step(initialize(net, x), [x])
    actual = under_amp(net, [x], dtype)
    for name in net.collect_params():
        assert error(actual[name], expected[name]) < 2e-5


@pytest.mark.parametrize("layer", ["pointwise", "pointwise, strided", "depthwise", "dense"])
def test_gradients_of_two_readers_are_summed(layer, dtype, engine):
    make, shape = CASES[layer]
    check(Model(lambda F, x, a, b: a(x) + b(x), make(), make()), [shape], dtype)


@pytest.mark.parametrize("case", ["3x3, winograd, 5x5 tiles", "3x3, winograd, many tiles"])
@pytest.mark.parametrize("half_weights", [False, True])
def test_a_shared_weight_gets_both_gradients(case, half_weights, dtype, engine):
    make, shape = CASES[case]
    net = Model(lambda F, x, y, layer: [layer(x), layer(y)], make())
    inputs = [exact(shape, seed) for seed in range(2)]
    expected = step(initialize(net, *inputs), inputs)
    if half_weights:
        gluon_mp.cast(net, dtype)
    assert_close(under_amp(net, inputs, dtype), expected, dtype)


WITH_A_WEIGHT = {
    "FullyConnected": ({"num_hidden": 6}, (5, 8), (6, 8)),
    "Convolution": ({"kernel": (1, 1), "num_filter": 6}, (2, 8, 3, 3), (6, 8, 1, 1)),
    "Deconvolution": ({"kernel": (1, 1), "num_filter": 8}, (2, 6, 3, 3), (6, 8, 1, 1)),
}


@pytest.mark.parametrize("op", WITH_A_WEIGHT)
@pytest.mark.parametrize("made_by", ["reshape", "relu"])
def test_a_16_bit_weight_may_be_a_view_or_a_result(op, made_by, dtype, engine):
    options, x_shape, w_shape = WITH_A_WEIGHT[op]
    x, w = exact(x_shape), exact(w_shape, 1).abs() + 0.5
    w = gluon_mp.astype(w, dtype)

    def layer(F, x, w):
        return getattr(F, op)(x, w, no_bias=True, **options)

    # Both ways of making the weight leave its values as they are. Stock refuses the view.
    expected = step(Model(layer), [x, gluon_mp.astype(w, "float32")])
    made = {"reshape": lambda w: w.reshape((-1,)).reshape(w_shape), "relu": lambda w: w.relu()}
    net = Model(lambda F, x, w: layer(F, x, made[made_by](w)))
    assert_close(under_amp(net, [x, w], dtype), expected, dtype)


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("op, leading", [("dot", ()), ("batch_dot", (3,)), ("batch_dot", (2, 3))])
def test_matrix_products(op, leading, transpose_a, transpose_b, dtype, engine):
    a, b = (13, 21)[:: -1 if transpose_a else 1], (21, 18)[:: -1 if transpose_b else 1]
    turns = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    net = Model(lambda F, x, y: getattr(F, op)(half(F, x), half(F, y), **turns))
    check(net, [leading + a, leading + b], dtype, roundings=1)


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
@pytest.mark.parametrize("columns, terms", [(1, 64), (6, 65), (67, 95), (130, 1000)])
def test_few_rows_are_multiplied_as_dot_products(rows, columns, terms, dtype, monkeypatch):
    monkeypatch.delenv("GLUON_MP_ENGINE", raising=False)
    a, b = exact((3, rows, terms)), exact((3, columns, terms), 1)
    expected = np.einsum("bik,bjk->bij", a.asnumpy().astype("float64"), b.asnumpy())
    net = Model(lambda F, x, y: F.batch_dot(half(F, x), half(F, y), transpose_b=True))
    with program.timed_layers() as timings:
        actual = under_amp(net, [a, b], dtype)["output 0"]
    assert "dots" in {run.kernel for runs in timings.values() for run in runs}
    assert error(actual, expected) < 2e-6


def test_a_batch_of_long_transposed_products(dtype, engine):
    net = Model(lambda F, x, y: half(F, F.batch_dot(half(F, x), half(F, y), transpose_a=True)))
    check(net, [(3, 2048, 8), (3, 2048, 4)], dtype, roundings=1)


@pytest.mark.parametrize("case", ["3x3, winograd", "narrow groups", "depthwise", "first layer"])
def test_inference_folds_batch_norm_and_follows_its_changes(case, dtype, engine):
    make, shape = CASES[case]
    norm = nn.BatchNorm()
    net = Model(lambda F, x, a, b, n: half(F, F.relu(n(a(x)) + b(x))), make(), make(), norm)
    x = exact(shape)
    initialize(net, x)
    variance = norm.running_var.data().copy()
    expected = []
    for factor in (1, 4):
        norm.running_var.set_data(variance * factor)
        expected.append(floats(net(x)))
    amp.init(dtype, layout_optimization=True)
    net.hybridize()
    for factor, wanted in zip((1, 4), expected, strict=True):
        norm.running_var.set_data(variance * factor)
        assert_close({"y": floats(net(x))}, {"y": wanted}, dtype)


@settings(max_examples=60)
@given(st.data())
def test_random_convolutions(data):
    number = lambda low, high: data.draw(st.integers(low, high))  # noqa: E731
    pair = lambda low, high: (number(low, high), number(low, high))  # noqa: E731
    groups, kernel, dilation = data.draw(st.sampled_from([1, 1, 2, 6])), pair(1, 4), pair(1, 2)
    layer = nn.Conv2D(groups * number(1, 20), kernel, pair(1, 3), pair(0, 3), dilation, groups)
    size = np.multiply(np.subtract(kernel, 1), dilation) + pair(1, 9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLUON_MP_ENGINE", data.draw(st.sampled_from(ENGINES)))
        check(hidden(layer), [(number(2, 3), groups * number(1, 20), *size)], "bfloat16", 1)


def test_a_dense_layer_packs_its_weight_once_in_inference_and_again_after_a_write(engine):
    dense, x = nn.Dense(150), exact((40, 96))
    net = initialize(hidden(dense), x)
    amp.init("bfloat16", guard=False)
    net.hybridize()
    for seed in (1, 2):
        dense.weight.set_data(exact((150, 96), seed))
        expected = floats(x) @ floats(dense.weight.data()).T + floats(dense.bias.data())
        before = program.core().gmp_weight_casts()
        for _ in range(3):
            assert_close({"y": floats(net(x))}, {"y": expected}, "bfloat16", 1)
        assert program.core().gmp_weight_casts() - before == 1
