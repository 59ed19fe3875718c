"""The native step and sums of squares: ordering, layouts, lifetimes and extreme values."""

import os
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd

import gluon_mp
from gluon_mp import optimizer as ours
from gluon_mp._native import fused_step, loader
from gluon_mp.optimizer._mixin import with_masters
from gluon_mp.optimizer._traits import Traits

pytestmark = pytest.mark.skipif(bool(loader.absence()), reason="no native core")


def sum_of_squares(arrays):
    return fused_step.sum_of_squares(arrays, mx.cpu())


def step(weights, grads, rate=1):
    optimizer = ours.SGD(learning_rate=rate)
    states = [optimizer.create_state_multi_precision(0, weight) for weight in weights]
    optimizer.update_multi_precision(list(range(len(weights))), weights, grads, states)


def test_steps_are_ordered_with_other_operators_and_outlive_their_arrays():
    weight, seen = nd.zeros(100_000), []
    for _ in range(10):
        step([weight], [nd.ones_like(weight) * -1])
        seen.append(weight.min() + weight.max())
    assert [x.asscalar() for x in seen] == list(range(2, 22, 2))


def test_weights_and_gradients_in_a_blocked_layout():
    net = mx.gluon.nn.Conv2D(16, 3, in_channels=16)
    net.initialize()
    weight, x = net.weight.data(), nd.random.normal(shape=(2, 16, 5, 5))
    before = weight.asnumpy()
    # Inference reorders the weight, and a convolution's result is blocked too.
    grad = net(nd.tile(x, (8, 1, 1, 1)))
    expected = net(nd.tile(x, (8, 1, 1, 1))).asnumpy()
    step([weight], [grad])
    np.testing.assert_array_equal(weight.asnumpy(), before - expected)
    result = net(x)
    total = sum_of_squares([result]).asscalar()
    np.testing.assert_allclose(total, np.square(result.asnumpy()).sum(), rtol=1e-5)


def test_views_of_one_buffer_and_a_weight_named_twice():
    buffer, twice = nd.arange(8), nd.zeros(2)
    step([buffer[:2], buffer[2:4], twice, twice], [buffer[4:6], buffer[6:]] * 2)
    assert buffer.asnumpy().tolist() == [-4, -4, -4, -4, 4, 5, 6, 7]
    assert twice.asnumpy().tolist() == [-10, -12]


def test_numpy_style_arrays_of_any_rank():
    with mx.util.np_shape():
        weights = [mx.np.ones(shape) for shape in [(), (0, 3), (9,)]]
        step(weights, [weight.copy() for weight in weights], rate=0.5)
        assert [weight.asnumpy().sum() for weight in weights] == [0.5, 0, 4.5]


def test_a_stock_trainer_makes_few_engine_calls(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        "gluon_mp._native.fused_step.FusedStep.push",
        lambda self, settings, per_tensor: sizes.append(len(per_tensor["lr"])),
    )
    params = [mx.gluon.Parameter(f"w{i}", shape=1) for i in range(70)]
    for param in params:
        param.initialize()
    with mx.autograd.record():
        loss = nd.add_n(*(param.data() for param in params))
    loss.backward()
    mx.gluon.Trainer(params, ours.Adam()).step(1)
    assert sizes == [60, 10]


@pytest.mark.parametrize(
    "name",
    sorted(set(ours.__all__) - {"create", "MultiPrecisionMixin", "LBSGD", "SGLD", "GroupAdaGrad"}),
)
def test_each_fused_optimizer_runs_its_kernel_and_not_its_python_update(name):
    optimizer, weight = ours.create(name), nd.ones(3)
    optimizer.update = None
    mx.optimizer.get_updater(optimizer)(0, nd.ones(3), weight)
    assert (weight.asnumpy() < 1).all()


@pytest.mark.parametrize(
    ("kernel", "error", "word"), [("adamm", ValueError, "adamm"), ("adam", AttributeError, "beta1")]
)
def test_a_kernel_or_a_setting_that_does_not_exist_is_an_error(kernel, error, word, monkeypatch):
    monkeypatch.setattr(ours.SGD, "_traits", Traits(kernel))
    with pytest.raises(error, match=word):
        step([nd.ones(3)], [nd.ones(3)])


def test_the_bits_do_not_depend_on_the_number_of_threads():
    script = """
import gluon_mp, mxnet as mx, numpy as np, zlib
random = np.random.default_rng(0)
weight, grad = (mx.nd.array(random.normal(size=400_003)) for _ in range(2))
mx.optimizer.get_updater(gluon_mp.optimizer.LAMB(learning_rate=1))(0, grad, weight)
print(zlib.crc32(weight.asnumpy()))
"""
    results = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": threads}
        )
        for threads in ("1", "3")
    }
    assert len(results) == 1


def test_sums_of_squares_match_numpy_in_mixed_lists():
    arrays = [
        gluon_mp.array(np.random.normal(size=size) * scale, dtype)
        for size in (1, 7, 8, 33, 70_001)
        for dtype, scale in [
            ("fp32", 1),
            ("fp16", 1e4),
            ("bf16", 1e37),
            ("fp32", 1e-30),
            ("bf16", 0),
        ]
    ]
    expected = [np.square(gluon_mp.asnumpy(x).astype(np.float64)).sum() for x in arrays]
    np.testing.assert_allclose(sum_of_squares(arrays).asnumpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_sum_is_finite_exactly_when_its_array_is(bad, dtype):
    arrays = []
    for position in 0, 20_000, 20_010:
        values = np.ones(20_011)
        values[position] = bad
        arrays += [gluon_mp.array(values, dtype), nd.ones(3)]
    assert np.isfinite(sum_of_squares(arrays).asnumpy()).tolist() == [False, True] * 3


def test_sums_refuse_what_the_core_cannot_read(monkeypatch):
    assert sum_of_squares([nd.ones(2), nd.ones((2, 2)).tostype("csr")]) is None
    monkeypatch.setenv("GLUON_MP_NATIVE", "0")
    assert sum_of_squares([nd.ones(2)]) is None


@pytest.mark.parametrize("rows", [[], [3], [0, 1, 700, 4999]])
def test_sums_read_the_rows_that_a_sparse_array_has(rows):
    dense = np.zeros((5000, 7), np.float32)
    dense[rows] = np.random.normal(size=(len(rows), 7))
    # A larger array has been in its place before.
    sparse = nd.full(dense.shape, np.inf).tostype("row_sparse")
    nd.array(dense).tostype("row_sparse").copyto(sparse)
    np.testing.assert_allclose(sum_of_squares([sparse]).asscalar(), np.square(dense).sum(), 1e-6)


def test_gluonnlps_bertadam_gets_the_fused_step(monkeypatch):
    class BERTAdam(mx.optimizer.Optimizer):
        """Like GluonNLP's, it runs MXNet's AdamW operator, which corrects no bias."""

        __module__ = "gluonnlp.optimizer.bert_adam"
        beta1, beta2, epsilon = 0.9, 0.999, 1e-3

        def create_state(self, index, weight):
            return nd.zeros_like(weight), nd.zeros_like(weight)

        def update(self, index, weight, grad, state):
            rates = {"lr": 1, "eta": self.lr, "wd": self.wd, "epsilon": self.epsilon}
            rescale = nd.array([self.rescale_grad])
            nd.contrib.adamw_update(weight, grad, *state, rescale, out=weight, **rates)

    def run(optimizer):
        weight, updater = nd.arange(9), mx.optimizer.get_updater(optimizer)
        for grad in 1, -3, 2:
            updater(0, nd.arange(9) * grad, weight)
        return weight.asnumpy()

    options = {"learning_rate": 0.1, "wd": 0.2, "rescale_grad": 0.5}
    expected = run(BERTAdam(**options))
    monkeypatch.setattr(BERTAdam, "update", None)
    np.testing.assert_allclose(run(with_masters(BERTAdam(**options))), expected, rtol=1e-5)
