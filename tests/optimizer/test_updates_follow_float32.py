"""Every optimizer, with every option and dtype, against the stock optimizer on float32 weights."""

import itertools

import mxnet as mx
import numpy as np
import pytest

import gluon_mp
from gluon_mp import optimizer as ours

DTYPES = ("float32", "float16", "bfloat16")
MOMENTUM = {"momentum": [0.0, 0.9]}
OPTIONS = {
    "SGD": MOMENTUM,
    "ccSGD": MOMENTUM,
    "NAG": MOMENTUM,
    "Signum": MOMENTUM | {"wd_lh": [0.0, 0.1]},
    "FTML": {"beta1": [0.6, 0.3]},
    "LARS": MOMENTUM | {"eta": [0.5], "eps": [0, 0.1], "momentum_correction": [True, False]},
    "LBSGD": MOMENTUM | {"batch_scale": [1, 2], "warmup_strategy": ["linear", "lars"]},
    "LAMB": {"lower_bound": [None, 9], "upper_bound": [None, 2], "bias_correction": [True, False]},
    "DCASGD": MOMENTUM | {"lamda": [0.5]},
    "SGLD": {},
    "Adam": {"beta1": [0.9, 0.0], "epsilon": [1e-8, 0.1]},
    "AdamW": {"beta1": [0.9, 0.0], "epsilon": [1e-8, 0.1]},
    "AdaGrad": {"eps": [1e-7, 0.1]},
    "RMSProp": {"centered": [False, True], "clip_weights": [None, 0.5], "gamma2": [0.7]},
    "AdaDelta": {"rho": [0.9, 0.5]},
    "Ftrl": {"lamda1": [0.01, 0.3]},
    "Adamax": {"beta1": [0.9, 0.5]},
    "Nadam": {"schedule_decay": [0.004, 0.5]},
    "GroupAdaGrad": {"eps": [1e-5, 0.1], "wd": [0.0]},
}
SHARED = {"wd": [0.0, 0.1], "clip_gradient": [None, 0.3]}
FUSED = tuple(name for name in OPTIONS if name not in ("LBSGD", "SGLD", "GroupAdaGrad"))
SPARSE = ("SGD", "NAG", "LARS", "Adam", "AdamW", "AdaGrad", "Ftrl", "GroupAdaGrad", "RMSProp")
NAMES = {0: "a_weight", 1: "b_weight", 2: "c_weight", 3: "d_bias"}


class ReferenceAdamW(mx.optimizer.Adam):
    def update(self, index, weight, grad, state):
        self._update_count(index)
        t, w = self._index_update_count[index], weight.asnumpy().astype(np.float64)
        bound = self.clip_gradient or np.inf
        g = np.clip(grad.asnumpy() * self.rescale_grad, -bound, bound)
        state[0][:] = m = self.beta1 * state[0].asnumpy() + (1 - self.beta1) * g
        state[1][:] = v = self.beta2 * state[1].asnumpy() + (1 - self.beta2) * g**2
        step = m / (1 - self.beta1**t) / (np.sqrt(v / (1 - self.beta2**t)) + self.epsilon)
        weight[:] = w - self._get_lr(index) * (step + self._get_wd(index) * w)


class ReferenceDCASGD(mx.optimizer.DCASGD):
    """Stock's own arithmetic, with a momentum array whose truth value does not raise."""

    class Truthy(mx.nd.NDArray):
        __slots__ = ()

        def __bool__(self):
            return True

    def create_state(self, index, weight):
        momentum, previous = super().create_state(index, weight)
        if momentum is not None:
            momentum.__class__ = self.Truthy
        return momentum, previous


class ReferenceAdamax(mx.optimizer.Adamax):
    """Stock's own arithmetic, with a start from which it does not divide 0 by 0."""

    def create_state(self, index, weight):
        mean, peak = super().create_state(index, weight)
        return mean, peak + 1e-30


def pair(name, **options):
    """Our optimizer and its reference, each with a schedule, multipliers and a rescaling."""
    reference = globals().get(f"Reference{name}")
    for kind in getattr(ours, name), reference or mx.optimizer.Optimizer.opt_registry[name.lower()]:
        optimizer = kind(
            learning_rate=0.1,
            lr_scheduler=mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=0.1),
            rescale_grad=0.5,
            multi_precision=True,
            param_idx2name=NAMES,
            **options,
        )
        optimizer.set_lr_mult({"a_weight": 0.5})
        optimizer.set_wd_mult({"b_weight": 2.0})
        yield optimizer


def sample(shape):
    """Values that all three dtypes hold exactly."""
    return (np.random.randint(1, 128, shape) * np.random.choice([-1, 1], shape) / 64).astype("f")


def call(optimizer, indices, weights, grads, states):
    """One list call where the optimizer takes lists, and otherwise one call for each item."""
    mx.random.seed(1)
    columns = [indices, *([column[i] for i in indices] for column in (weights, grads, states))]
    if isinstance(optimizer, ours.MultiPrecisionMixin) or optimizer.aggregate_num:
        optimizer.update_multi_precision(*columns)
    else:
        for item in zip(*columns, strict=True):
            optimizer.update_multi_precision(*item)


def with_empty_rows(values, dtype):
    rows = np.arange(0, len(values), 2)
    # MXNet has no sparse bfloat16 array.
    data = gluon_mp.array(values[rows], dtype.replace("bfloat16", "float32"))
    return mx.nd.sparse.row_sparse_array((data, rows), values.shape, dtype=data.dtype)


def assert_follows(name, options, dtypes, shape=(3, 7), grad_dtypes=None, sparse=(), steps=None):
    mine, reference = pair(name, **options)
    start = [sample(shape) for _ in dtypes]
    weights = [gluon_mp.array(w, dtype) for w, dtype in zip(start, dtypes, strict=True)]
    expected = [mx.nd.array(w) for w in start]
    states = [mine.create_state_multi_precision(i, w) for i, w in enumerate(weights)]
    expected_states = [reference.create_state(i, w) for i, w in enumerate(expected)]
    for indices in steps or [list(range(len(dtypes)))] * 3:
        values = [sample(shape) for _ in dtypes]
        grads, wide = (
            [
                (with_empty_rows if i in sparse else gluon_mp.array)(values[i], dtype)
                for i, dtype in enumerate(kinds)
            ]
            for kinds in (grad_dtypes or dtypes, ["float32"] * len(dtypes))
        )
        call(mine, indices, weights, grads, states)
        call(reference, indices, expected, wide, expected_states)
    for i, (weight, state) in enumerate(zip(weights, states, strict=True)):
        assert (state.master is None) == (dtypes[i] == "float32")
        master = (weight if state.master is None else state.master).asnumpy()
        np.testing.assert_allclose(master, expected[i].asnumpy(), 2e-5, 2e-6, err_msg=str(options))
        stored = gluon_mp.asnumpy(weight)
        np.testing.assert_array_equal(stored, master.astype(stored.dtype))
        if i not in sparse:
            np.testing.assert_array_equal(gluon_mp.asnumpy(grads[i]).astype("f"), values[i])
    assert mine.num_update == reference.num_update


def combinations(options):
    return [dict(zip(options, v, strict=True)) for v in itertools.product(*options.values())]


def last_options(name):
    return combinations(SHARED | OPTIONS[name])[-1]


@pytest.mark.parametrize("name", FUSED)
def test_fused_optimizers_follow_float32_under_every_option(name, lowering):
    for options in combinations(SHARED | OPTIONS[name]):
        # Stock Signum refuses this pair.
        if not (options.get("wd_lh") and not options["momentum"]):
            assert_follows(name, options, (*DTYPES, "bfloat16"))


@pytest.mark.parametrize("name", [name for name in OPTIONS if name not in FUSED])
def test_other_optimizers_follow_float32_under_every_option(name):
    for options in combinations(SHARED | OPTIONS[name]):
        assert_follows(name, options, DTYPES)


@pytest.mark.parametrize("name", FUSED)
def test_a_gradient_may_have_another_dtype_than_its_weight(name, lowering):
    grad_dtypes = ("bfloat16", "float32", "float32", "float16")
    assert_follows(name, last_options(name), (*DTYPES, "bfloat16"), grad_dtypes=grad_dtypes)


@pytest.mark.parametrize("name", FUSED)
def test_tensors_that_are_cut_into_many_pieces(name):
    assert_follows(name, last_options(name), (*DTYPES, "bfloat16"), (3, 60001), steps=[[0, 1, 2]])


@pytest.mark.parametrize("name", FUSED)
def test_weights_that_miss_steps_keep_their_own_counts(name, lowering):
    assert_follows(name, last_options(name), DTYPES, steps=[[1], [1, 2], [0, 1, 2], [2, 0]])


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients_beside_dense_ones(name, lowering):
    options = last_options(name) | ({"wd": 0.0} if name == "AdaGrad" else {})
    assert_follows(name, options, (*DTYPES, "bfloat16"), sparse=(0, 1, 2))


@pytest.mark.parametrize("shape", [(700, 3), (9, 512), (5, 9001)])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("name", ["SGD", "NAG"])
def test_sparse_rows_that_straddle_blocks_and_pieces(name, momentum, shape):
    options = last_options(name) | {"momentum": momentum}
    assert_follows(name, options, DTYPES, shape, sparse=(0, 1, 2))


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_sparse_gradients_without_lazy_updates(name):
    assert_follows(name, last_options(name) | {"lazy_update": False}, DTYPES, sparse=(0, 1, 2))


@pytest.mark.parametrize("name", ["SGD", "LARS", "LAMB", "Adam"])
def test_the_gpu_route_follows_float32_on_a_cpu(name, monkeypatch):
    monkeypatch.setattr("gluon_mp.optimizer._mixin.is_gpu", lambda device: True)
    # Stock's float16 LARS takes the norm of the rounded weight, which is exact at the first step.
    steps = [[0, 1, 2, 3], [0, 2], [0, 2]] if name == "LARS" else None
    assert_follows(name, last_options(name), (*DTYPES, "float16"), steps=steps)


@pytest.mark.parametrize("name", OPTIONS)
def test_updates_too_small_for_16_bits_add_up(name, dtype, monkeypatch):
    monkeypatch.setattr("mxnet.optimizer.optimizer.normal", lambda *args, **kwargs: 0)
    options = {
        "LARS": {"eta": 1},
        "AdaDelta": {"epsilon": 2e-9},
        "AdaGrad": {"learning_rate": 2e-3, "eps": 100},
        "GroupAdaGrad": {"learning_rate": 2e-3, "eps": 100},
        "RMSProp": {"gamma1": 0},
        "SGLD": {"learning_rate": 4e-4},
        "Ftrl": {"learning_rate": 1, "lamda1": 0, "beta": 5000},
    }.get(name, {})
    results = []
    for kind in dtype, "float32":
        optimizer = ours.create(name, **{"learning_rate": 2e-4, "multi_precision": True} | options)
        weight, grad = gluon_mp.array([[1.0]], kind), gluon_mp.array([[1.0]], kind)
        state = optimizer.create_state_multi_precision(0, weight)
        if name == "Ftrl":
            # Its weight is a function of this state, whatever the weight was before.
            state.inner[0][:] = -5000
        history = []
        for _ in range(24):
            optimizer.update_multi_precision(0, weight, grad, state)
            history.append(gluon_mp.asnumpy(weight))
        results.append(np.ravel(history))
    half, wide = results
    assert half[0] == 1 and half[-1] < 1
    np.testing.assert_array_equal(half, wide.astype(half.dtype))
