"""Masters and moments in fewer bytes, against the same optimizer with float32 storage."""

import os
import pickle
import subprocess
import sys

import ml_dtypes
import mxnet as mx
import numpy as np
import pytest
from mxnet import nd
from pytest import approx

import gluon_mp
from gluon_mp import optimizer as ours
from gluon_mp._native import loader
from gluon_mp.optimizer._state import leaves_of
from tests.training.helpers import DETERMINISTIC

pytestmark = pytest.mark.skipif(bool(loader.absence()), reason="no native core")

#: Large enough for packed moments, with a last block and a last vector that are not full.
SHAPE = (67, 123)
MASTERS = [("split", "bfloat16")] + [
    (master, dtype) for master in ("compact", "stochastic") for dtype in ("bfloat16", "float16")
]


class Run:
    """One weight and its optimizer."""

    def __init__(self, name, start, dtype="bfloat16", **options):
        self.optimizer = ours.create(name, multi_precision=True, **options)
        self.weight = gluon_mp.array(start, dtype)
        self.state = self.optimizer.create_state_multi_precision(0, self.weight)

    def step(self, grad, times=1):
        if not isinstance(grad, nd.NDArray):
            grad = nd.array(np.broadcast_to(grad, self.weight.shape))
        for _ in range(times):
            self.optimizer.update_multi_precision(0, self.weight, grad, self.state)
        return self

    @property
    def stored(self):
        return gluon_mp.asnumpy(self.weight).astype(np.float32)

    @property
    def master(self):
        master = self.state.master
        if master is None:
            return self.stored
        return (master if isinstance(master, nd.NDArray) else master.unpack(self.weight)).asnumpy()

    def change(self, grad):
        before = self.master
        return self.step(grad).master - before


def normal(scale=1.0, shape=SHAPE):
    """Values that both 16-bit dtypes hold, at a scale near 1."""
    values = np.random.normal(size=shape).astype(ml_dtypes.bfloat16).astype(np.float16)
    return values.astype(np.float32) * scale


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def bytes_of(state):
    arrays = [getattr(x, "words", x) for x in leaves_of(list(state)) if x is not None]
    return sum(x.size * np.dtype(x.dtype).itemsize for x in arrays)


@pytest.mark.parametrize(
    ("master", "state_dtype", "expected"),
    [
        ("float32", "float32", 16),
        ("split", "bfloat16", 10),
        ("compact", "int8", 7.125),
        ("stochastic", "int8", 6.125),
    ],
)
def test_adams_bytes_for_each_parameter(master, state_dtype, expected):
    run = Run("adam", normal(shape=(64, 64)), master=master, state_dtype=state_dtype).step(1)
    assert 2 + 2 + bytes_of(run.state) / 4096 == expected


def test_small_tensors_keep_float32_moments():
    run = Run("adam", normal(shape=4095), state_dtype="int8").step(1)
    assert [moment.dtype for moment in run.state.inner] == [np.float32] * 2


@pytest.mark.parametrize("name", [*DETERMINISTIC, "sgld"])
def test_a_split_master_is_the_float32_one_bit_for_bit(name):
    start, grads, runs = normal(), [normal() for _ in range(4)], []
    for master in "float32", "split":
        mx.random.seed(1)
        runs.append(Run(name, start, master=master, **DETERMINISTIC.get(name, {})))
        for grad in grads:
            runs[-1].step(grad)
    wide, split = runs
    np.testing.assert_array_equal(split.master.view(np.uint32), wide.master.view(np.uint32))
    is_tie = wide.master.view(np.uint32) & 0xFFFF == 0x8000
    np.testing.assert_array_equal(split.stored[~is_tie], wide.stored[~is_tie])


@pytest.mark.parametrize("name", DETERMINISTIC)
@pytest.mark.parametrize(
    ("master", "state_dtype", "dtype", "bound"),
    [("compact", "bfloat16", "float16", 0.01), ("compact", "int8", "bfloat16", 0.06)],
)
def test_every_optimizer_follows_its_float32_storage(name, master, state_dtype, dtype, bound):
    # Rows whose gradients differ by a factor of 100, as neighbours in a layer do.
    scales = np.logspace(-2, 0, SHAPE[0])[np.random.permutation(SHAPE[0]), None]
    start, pull = normal(2**-6), normal()
    options = {**DETERMINISTIC[name], "learning_rate": 0.01} | (
        {"eta": 1} if name == "lars" else {}
    )
    wide = Run(name, start, dtype, **options)
    packed = Run(name, start, dtype, master=master, state_dtype=state_dtype, **options)
    for _ in range(12):
        grad = (pull + normal()) * scales
        wide.step(grad), packed.step(grad)
    assert error(packed.master - start, wide.master - start) < bound
    assert bytes_of(packed.state) < bytes_of(wide.state)


@pytest.mark.parametrize(("master", "dtype"), MASTERS)
@pytest.mark.parametrize("name", ["sgd", "lbsgd"])
@pytest.mark.parametrize("start", [1.5, -(2**-16)])
def test_steps_far_below_the_last_place_add_up(master, dtype, name, start):
    last_place = 2**-24 if dtype == "float16" and start < 0 else None
    last_place = last_place or abs(float(np.spacing(np.array(start, np.float32)))) * (
        2**16 if dtype == "bfloat16" else 2**13
    )
    # A quarter of what a compact master can tell.
    step, count = last_place / 1024, 64
    run = Run(name, np.full((512, 512), start), dtype, master=master, learning_rate=1)
    moved = run.step(-step, count).master.astype(np.float64) - start
    assert moved.mean() == approx(count * step, rel=0.05)
    assert np.abs(moved).max() <= (5 if master == "stochastic" else 0.25) * last_place


@pytest.mark.parametrize(("master", "dtype"), MASTERS)
def test_a_weight_set_from_outside_takes_effect_and_keeps_less_than_half_a_place(master, dtype):
    run = Run("sgd", normal(), dtype, master=master, learning_rate=0.01).step(normal())
    values = np.resize([0, -0.0, 1, -2, 3.25, np.inf, 2**-20], SHAPE).astype(np.float32)
    gluon_mp.array(values, dtype).copyto(run.weight)
    finite = np.isfinite(values)
    np.testing.assert_allclose(run.master[finite], values[finite], rtol=2**-8, atol=2**-25)
    assert (run.master[~finite] > 3e38).all()
    np.testing.assert_array_equal(run.step(0).stored[finite], values[finite])


@pytest.mark.parametrize(("master", "dtype"), MASTERS)
def test_an_overflow_is_not_hidden(master, dtype):
    run = Run("sgd", np.ones(4), dtype, master=master, learning_rate=1)
    np.testing.assert_array_equal(
        run.step([np.nan, np.inf, -np.inf, 0]).stored, [np.nan, -np.inf, np.inf, 1]
    )


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("huge", ["all", "a few"])
def test_steps_grow_back_after_one_huge_gradient(state_dtype, huge):
    is_huge = np.random.random(SHAPE) < (1 if huge == "all" else 0.02)
    sizes = []
    for storage in "float32", state_dtype:
        run = Run("adam", np.zeros(SHAPE), "float32", state_dtype=storage, learning_rate=1e-3)
        run.step(1, 10).step(np.where(is_huge, 300, 1))
        changes = [run.step(1, 1000).change(1) for _ in range(4)]
        sizes.append(
            [[x[part].mean() for x in changes] for part in (is_huge, ~is_huge | is_huge.all())]
        )
    assert sizes[0][0][-1] / sizes[0][0][0] > 3
    np.testing.assert_allclose(sizes[1], sizes[0], rtol=0.06)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("decades", [4, 30])
def test_faint_gradients_beside_strong_ones_neither_explode_nor_stall(state_dtype, decades):
    scales = 10 ** np.random.uniform(-decades / 2, decades / 2, SHAPE)
    runs = [
        Run("adam", np.zeros(SHAPE), "float32", state_dtype=storage, epsilon=1e-30, learning_rate=1)
        for storage in ("float32", state_dtype)
    ]
    for _ in range(30):
        grad = scales * np.random.uniform(0.5, 1.5, SHAPE)
        wide, packed = (run.change(grad) for run in runs)
        # The coarsest codes are a quarter apart, and both moments are rounded at each step.
        assert np.abs(packed).max() < 2 * np.abs(wide).max()
    assert (runs[1].master < 0).all()
    if decades == 4:
        np.testing.assert_allclose(runs[1].master, runs[0].master, rtol=0.4)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_embeddings_rare_rows_still_learn(is_sparse):
    shape, rare = (200, 50), np.arange(200) % 10 == 3
    options = [{}, {"master": "compact", "state_dtype": "int8"}]
    runs = [Run("adam", np.zeros(shape), learning_rate=0.01, **storage) for storage in options]
    for number in range(200):
        grad = np.where(rare[:, None], 1e-3 * (number % 50 == 0), 1 + normal(shape=shape))
        grad = nd.array(grad).tostype("row_sparse" if is_sparse else "default")
        before = runs[1].master
        for run in runs:
            run.step(grad)
        if is_sparse and number % 50:
            np.testing.assert_array_equal(runs[1].master[rare], before[rare])
    wide, packed = (run.master[rare] for run in runs)
    assert packed.mean() == approx(wide.mean(), rel=0.03) and error(packed, wide) < 0.2


def test_the_bits_depend_on_the_tensor_but_not_on_the_number_of_threads():
    script = """
import gluon_mp, mxnet as mx, numpy as np, zlib
start, grad = np.random.default_rng(0).normal(size=(2, 400_003))
optimizer = gluon_mp.optimizer.LAMB(master="stochastic", state_dtype="int8")
updater = mx.optimizer.get_updater(optimizer)
for index in 0, 1:
    weight = gluon_mp.array(start, "bfloat16")
    for _ in range(3):
        updater(index, gluon_mp.array(grad, "bfloat16"), weight)
    print(zlib.crc32(weight.asnumpy()))
"""
    one, three = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": threads}
        ).split()
        for threads in ("1", "3")
    )
    assert one == three and one[0] != one[1]


def test_an_updater_pickles_packed_states_and_another_storage_takes_them():
    start, grad = normal(), nd.array(normal())

    def run(first, second):
        weight = gluon_mp.array(start, "bfloat16")
        updater = mx.optimizer.get_updater(ours.Adam(0.01, multi_precision=True, **first))
        updater(0, grad, weight)
        if second is not None:
            saved = updater.get_states()
            optimizer = ours.Adam(0.01, multi_precision=True, begin_num_update=1, **second)
            updater = mx.optimizer.get_updater(pickle.loads(pickle.dumps(optimizer)))
            updater.set_states(saved)
        updater(0, -grad, weight)
        return gluon_mp.asnumpy(weight).astype("f"), bytes_of(updater.states[0])

    small = {"master": "compact", "state_dtype": "int8"}
    (packed, few), (wide, many) = run(small, None), run({}, None)
    np.testing.assert_array_equal(run(small, small)[0], packed)
    for (found, size), expected in (run(small, {}), many), (run({}, small), few):
        assert size == expected and error(found - start, wide - start) < 0.1


@pytest.mark.parametrize("master", ["split", "compact", "stochastic"])
def test_a_weight_that_is_cast_between_steps(master):
    run = Run("sgd", np.ones(SHAPE), master=master, learning_rate=1).step(0.25)
    for dtype, expected in ("float32", 0.5), ("bfloat16", 0.25):
        run.weight = gluon_mp.astype(run.weight, dtype)
        np.testing.assert_array_equal(run.step(0.25).master, expected)


class Plain(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return weight.copy()

    def update(self, index, weight, grad, state):
        weight -= self.lr * grad


@pytest.mark.parametrize("order", [1, -1])
def test_a_users_optimizer_takes_master_but_not_state_dtype(order):
    kind = type("Mine", (ours.MultiPrecisionMixin, Plain)[::order], {})
    weight = gluon_mp.array([1], "bfloat16")
    updater = mx.optimizer.get_updater(kind(learning_rate=2**-12, master="Split"))
    for _ in range(16):
        updater(0, nd.ones(1), weight)
    assert gluon_mp.asnumpy(weight) == 1 - 2**-8 and bytes_of(updater.states[0]) < 2048
    with pytest.raises(ValueError, match="own create_state"):
        kind(state_dtype="int8")


def test_what_cannot_work_is_refused_with_what_can(monkeypatch):
    with pytest.raises(ValueError, match=r"master must be one of .*'compact'.* not 'int8'"):
        ours.Adam(master="int8")
    with pytest.raises(ValueError, match=r"state_dtype must be one of .* not 'float16'"):
        ours.create("adam", state_dtype="float16")
    with pytest.raises(ValueError, match=r"needs bfloat16 .* 'compact' or 'stochastic'"):
        Run("sgd", [1], "float16", master="split")
    run = Run("sgd", [1], master="split")
    run.weight = gluon_mp.astype(run.weight, "float16")
    with pytest.raises(ValueError, match="needs bfloat16"):
        run.step(1)
    assert (run.stored, run.optimizer.num_update) == (1, 0)

    weight = gluon_mp.array([1], "float16")
    with monkeypatch.context() as patch:
        patch.setattr(nd.NDArray, "context", mx.gpu(0))
        for storage in {"master": "compact"}, {"master": "stochastic"}, {"state_dtype": "int8"}:
            with pytest.raises(ValueError, match=r"CPU only.*gpu\(0\).*master='float32'"):
                ours.Adam(**storage).create_state_multi_precision(0, weight)
    monkeypatch.setenv("GLUON_MP_NATIVE", "0")
    with pytest.raises(ValueError, match="native core"):
        Run("adam", [1], state_dtype="bfloat16")
