"""Masters and states through stock's Updater, Trainer and Module, and users' own optimizers."""

import pickle
import warnings
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd

import gluon_mp
from gluon_mp import _warnings, amp
from gluon_mp import optimizer as ours
from gluon_mp.optimizer._mixin import scaling_gradients, with_masters

NAMES = [name for name in ours.__all__ if name not in ("create", "MultiPrecisionMixin")]


class Plain(mx.optimizer.Optimizer):
    """A user's SGD, which uses the gradient as scratch space."""

    def update(self, index, weight, grad, state):
        grad *= self.lr
        weight -= grad


def ones(dtype="float32", ctx=None):
    return gluon_mp.array(np.ones((2, 5)), dtype, ctx)


def values(x):
    return gluon_mp.asnumpy(x).astype(np.float32)


def updater_for(name, **options):
    return mx.optimizer.get_updater(ours.create(name, **{"multi_precision": True} | options))


def run(updater, weight, steps=1):
    for _ in range(steps):
        updater(0, ones(weight.dtype, weight.context), weight)
    state = updater.states[0]
    return values(weight if getattr(state, "master", None) is None else state.master)


@pytest.mark.parametrize("name", NAMES)
def test_every_optimizer_has_one_float32_layout_that_survives_saving(name, dtype):
    weight, first, second = ones(dtype), updater_for(name), updater_for(name)
    run(first, weight)
    second.set_states(first.get_states(dump_optimizer=True))
    assert type(second.optimizer) is getattr(ours, name)
    moved = weight.copyto(mx.cpu(0))
    results = []
    for updater, w in (first, weight), (second, moved):
        mx.random.seed(1)
        results.append(run(updater, w))
    np.testing.assert_array_equal(*results)
    master, inner = second.states[0].master, second.states[0].inner
    arrays = [master, *(inner if isinstance(inner, tuple) else [inner])]
    assert {array.dtype for array in arrays if array is not None} == {np.float32}


def test_states_saved_by_the_first_release_load():
    updater = updater_for("sgd")
    updater.set_states((Path(__file__).parent / "sgd_states_v1.pickle").read_bytes())
    # They are those of one step from 1 at rate 0.1 with momentum 0.5.
    np.testing.assert_allclose(run(updater, gluon_mp.array(np.full((2, 5), 0.9), "bf16")), 0.75)


@pytest.mark.parametrize("name", ["sgd", "lars", "lamb", "adam", "adamax"])
def test_a_weight_set_from_outside_replaces_its_master(name, dtype, lowering):
    results = []
    for weight in ones(dtype), ones():
        updater = updater_for(name, learning_rate=0.1)
        run(updater, weight)
        gluon_mp.array(np.full(5, 5.0), weight.dtype).copyto(weight[0])
        results.append(run(updater, weight))
    np.testing.assert_allclose(*results, rtol=1e-6)
    if name == "sgd":
        np.testing.assert_allclose(results[0][:, 0], [4.9, 0.8], rtol=1e-6)


def test_set_data_under_a_stock_trainer(lowering):
    w = gluon.Parameter("w", shape=1, dtype="float16", init="ones")
    w.initialize()
    trainer = gluon.Trainer([w], ours.SGD(learning_rate=0.1, multi_precision=True))
    for start, end in (1, 0.9), (5, 4.9):
        w.set_data(nd.array([start]))
        with mx.autograd.record():
            loss = w.data() * 1
        loss.backward()
        trainer.step(1)
        assert w.data().asnumpy() == np.float16(end)


@pytest.mark.parametrize("saver", [ours.create, mx.optimizer.create])
@pytest.mark.parametrize("saved, loaded", [("float32", "float16"), ("float16", "float32")])
@pytest.mark.parametrize("name", ["adam", "sgd", "nag", "lbsgd"])
def test_states_load_beside_another_dtype(name, saved, loaded, saver, lowering):
    options = {"learning_rate": 0.125} | ({} if name == "adam" else {"momentum": 0.5})
    first, weight = (
        mx.optimizer.get_updater(saver(name, multi_precision=True, **options)),
        ones(saved),
    )
    run(first, weight)
    second = updater_for(name, begin_num_update=1, **options)
    second.set_states(first.get_states())
    weight = gluon_mp.astype(weight, loaded)
    run(second, weight, 2)
    expected = run(updater_for(name, **options), ones(), 3)
    np.testing.assert_allclose(values(weight), expected, atol=5e-4)


def test_module_trains_float16_weights_and_resumes(tmp_path):
    w = mx.sym.var("w_weight", shape=(1,), dtype="float16")
    loss = mx.sym.MakeLoss(w.astype("float32") * mx.sym.var("data"))
    module = mx.mod.Module(loss, label_names=None)
    module.bind([("data", (1,))])
    module.init_params(mx.init.One())
    module.init_optimizer(optimizer=ours.SGD(learning_rate=1e-4, multi_precision=True))
    for _ in range(10):
        module.forward_backward(mx.io.DataBatch([nd.ones(1)]))
        module.update()
        module.save_optimizer_states(str(tmp_path / "states"))
        module.load_optimizer_states(str(tmp_path / "states"))
    assert module.get_params()[0]["w_weight"].asnumpy() == np.float16(0.999)


def test_row_sparse_float16_weights_keep_masters():
    weight, updater = ones("float16").tostype("row_sparse"), updater_for("sgd", learning_rate=1e-4)
    for _ in range(10):
        updater(0, ones("float16").tostype("row_sparse"), weight)
    np.testing.assert_array_equal(weight.asnumpy(), np.float16(0.999))


@pytest.mark.parametrize("name", ["lars", "nadam", "lbsgd"])
def test_copies_on_several_devices_stay_equal(name):
    results = []
    for count in 1, 2:
        options = {} if name == "nadam" else {"momentum": 0.9}
        schedule = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=0.1)
        optimizer = ours.create(name, learning_rate=0.1, lr_scheduler=schedule, **options)
        copies = [(mx.optimizer.get_updater(optimizer), ones(ctx=mx.cpu(i))) for i in range(count)]
        for _ in range(3):
            last = [run(updater, weight) for updater, weight in copies]
        results += last
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)


def test_without_masters_weights_are_rounded_at_each_step_and_there_is_one_warning(dtype, lowering):
    _warnings.forget_warnings()
    with pytest.warns(UserWarning, match="multi_precision=True") as caught:
        results = [
            run(updater_for("adam", multi_precision=False, learning_rate=rate), ones(dtype), 4)
            for rate in (1e-4, 0.125)
        ]
    assert [warning.category for warning in caught].count(UserWarning) == 1
    assert [result[0, 0] for result in results] == [1, 0.5]


@pytest.mark.parametrize("level, has_master", [("O2", True), ("O3", False)])
def test_an_opt_level_decides_on_masters_without_a_warning(level, has_master):
    amp.init("bfloat16", opt_level=level)
    _warnings.forget_warnings()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        state = ours.Adam().create_state_multi_precision(0, ones("bfloat16"))
    assert (state.master is not None) == has_master


@pytest.mark.parametrize(
    "make",
    [
        type("First", (ours.MultiPrecisionMixin, Plain), {}),
        type("Last", (Plain, ours.MultiPrecisionMixin), {}),
        lambda **options: with_masters(Plain(**options)),
        lambda **options: pickle.loads(pickle.dumps(with_masters(Plain(**options)))),
    ],
)
def test_a_users_optimizer_gains_masters(make, dtype):
    updater = mx.optimizer.get_updater(make(learning_rate=1e-4, multi_precision=True))
    grad, weight = ones(), ones(dtype)
    for _ in range(10):
        updater(0, grad, weight)
    np.testing.assert_allclose(values(updater.states[0].master), 0.999, rtol=1e-6)
    np.testing.assert_array_equal(values(grad), 1)


@pytest.mark.parametrize(
    "make",
    [ours.SGD, ours.AdaDelta, Plain, lambda: ours.LBSGD(batch_scale=2, warmup_strategy="lars")],
)
def test_a_changing_loss_scale_leaves_no_trace(make):
    results = []
    for scales in (1, 1), (8, 1024):
        weight, optimizer = ones(), with_masters(make())
        updater = mx.optimizer.get_updater(optimizer)
        for scale in scales:
            with scaling_gradients(optimizer, 1 / scale):
                updater(0, ones("float16") * scale, weight)
        assert optimizer.rescale_grad == 1
        results.append(values(weight))
    assert (results[0] < 1).all()
    np.testing.assert_array_equal(*results)


def test_the_owner_still_controls_an_adopted_optimizer():
    optimizer = mx.optimizer.SGD(multi_precision=True)
    updater = mx.optimizer.get_updater(with_masters(optimizer))
    optimizer.set_learning_rate(0.25)
    np.testing.assert_array_equal(run(updater, ones("bfloat16")), 0.75)


def test_overrides_in_a_subclass_are_not_bypassed(dtype):
    class Doubling(ours.Adam):
        def update(self, index, weight, grad, state):
            weight *= 2

    class Ascending(mx.optimizer.SGD):
        def update_multi_precision(self, indices, weights, grads, states):
            super().update_multi_precision(indices, weights, [-g for g in grads], states)

    for optimizer in Doubling(), with_masters(Ascending(learning_rate=1)):
        optimizer.multi_precision = True
        np.testing.assert_array_equal(run(mx.optimizer.get_updater(optimizer), ones(dtype)), 2)


@pytest.mark.parametrize("name", ["sgd", "adamax"])
def test_bad_calls_are_named_and_change_nothing(name, lowering):
    optimizer, weights = ours.create(name, multi_precision=True), [ones("bf16"), ones("bf16")]
    states = [optimizer.create_state_multi_precision(i, w) for i, w in enumerate(weights)]
    for grads, given, error, message in [
        ([ones(), nd.ones((5, 2))], states, ValueError, r"weight 1 has shape \(2, 5\)"),
        ([ones()], states, ValueError, "got 2, 1 and 2"),
        ([ones(), np.ones((2, 5))], states, TypeError, "NDArray and ndarray"),
        ([ones(), ones()], [states[0], nd.ones(3)], ValueError, r"was given float32\[3\]"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.update_multi_precision([0, 1], weights, grads, given)
    assert optimizer.num_update == 0
    np.testing.assert_array_equal(values(states[0].master), 1)


def test_create_takes_any_letter_case_and_lists_the_names():
    assert type(ours.create(" AdamW")) is ours.AdamW
    assert "adamw" not in mx.optimizer.Optimizer.opt_registry
    with pytest.raises(ValueError, match=r"'adan' names no optimizer.*adamw"):
        ours.create("adan")
