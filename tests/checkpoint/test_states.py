import pickle
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from pytest import approx

import gluon_mp
from gluon_mp import amp
from tests.training.helpers import (
    DETERMINISTIC,
    INF,
    TWO,
    Weight,
    fit,
    mlp,
    rounded,
    sgd,
    step,
    weights,
)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "trainer.states")


def test_the_loss_scale_comes_back_and_leaves_no_stray_factor(path):
    amp.init("float16")
    net = Weight()
    trainer = sgd(net)
    for gradient in [INF] * 6 + [1]:
        step(net, trainer, gradient)
    trainer.save_states(path)
    trainer = sgd(net)
    trainer.load_states(path)
    assert (trainer.loss_scale, trainer.skipped_steps) == (1024, 6)
    assert trainer.optimizer.rescale_grad == 1
    step(net, trainer, 1)
    assert net.values == approx([0.8])


@pytest.mark.parametrize("kinds", [("float32", "float16"), ("float16", "float32")])
def test_adam_continues_in_another_precision(path, kinds):
    def run(dtypes):
        value = 1
        for at, dtype in enumerate(dtypes):
            net = Weight(dtype)
            net.w.set_data(nd.array([value]))
            options = {"learning_rate": 0.125, "multi_precision": True}
            trainer = gluon_mp.Trainer([net.w], "adam", options, loss_scaler=8)
            if at:
                trainer.load_states(path)
            step(net, trainer, [1, -3][at])
            trainer.save_states(path)
            (value,) = net.values
        return value

    mean, variance = (0.09 - 0.3) / (1 - 0.9**2), (0.000999 + 0.009) / (1 - 0.999**2)
    assert run(kinds) == approx(0.875 - 0.125 * mean / variance**0.5, abs=2**-11)


@pytest.mark.parametrize("contexts", [TWO[:1], TWO])
@pytest.mark.parametrize("prefixes", [("d8_", "d9_"), ("d9_", "d10_"), ("z_", "a_")])
def test_states_find_their_parameters_whatever_the_prefixes(path, prefixes, contexts):
    def build(prefixes):
        net = gluon.nn.Sequential()
        net.add(*(gluon.nn.Dense(n, prefix=p) for n, p in zip((3, 2), prefixes, strict=True)))
        net.initialize(ctx=contexts)
        return net, gluon_mp.Trainer(net.collect_params(), "adam")

    net, trainer = build(("d0_", "d1_"))
    fit(net, trainer, range(2))
    trainer.save_states(path)
    net.save_parameters(f"{path}.params")
    fresh, other = build(prefixes)
    other.load_states(path)
    fresh.load_parameters(f"{path}.params", contexts)
    fit(net, trainer, [2])
    fit(fresh, other, [2])
    np.testing.assert_array_equal(weights(fresh), weights(net))


def test_loading_winds_a_schedule_back_but_keeps_how_it_was_set_up(path):
    def build(factor):
        schedule = mx.lr_scheduler.MultiFactorScheduler([1, 3], factor, base_lr=1)
        return sgd(net, options={"learning_rate": 1, "lr_scheduler": schedule})

    net = Weight()
    trainer = build(0.5)
    for number in range(5):
        step(net, trainer, 1)
        if number == 1:
            trainer.save_states(path)
    assert trainer.learning_rate == 0.25
    for resumed, last in ((trainer, 0.25), (build(0.1), 0.05)):
        resumed.load_states(path)
        assert resumed.learning_rate == 0.5
        for _ in range(3):
            step(net, resumed, 1)
        assert resumed.learning_rate == approx(last)


def test_a_users_optimizer_keeps_a_dict_of_arrays_and_numbers(path):
    class Averaging(mx.optimizer.Optimizer):
        def create_state(self, index, weight):
            return {"sum": nd.zeros_like(weight), "steps": 0}

        def update(self, index, weight, grad, state):
            state["sum"] += grad
            state["steps"] += 1
            weight[:] = state["sum"] / state["steps"]

    net = Weight()
    trainer = gluon_mp.Trainer([net.w], Averaging())
    step(net, trainer, 2)
    trainer.save_states(path)
    trainer = gluon_mp.Trainer([net.w], Averaging())
    trainer.load_states(path)
    step(net, trainer, 6)
    assert net.values == [4]


@pytest.mark.parametrize("name", sorted(DETERMINISTIC.keys() - {"adamw", "groupadagrad"}))
@pytest.mark.parametrize("stored", ["float32", "float16"])
def test_a_stock_trainers_file_continues_as_it_would_there(path, name, stored):
    options = {**DETERMINISTIC[name], "learning_rate": np.float64(0.03), "multi_precision": True}
    if name == "dcasgd":
        # The stock one raises with momentum.
        options["momentum"] = 0

    def advance(net, trainer, gradients):
        for gradient in gradients:
            with autograd.record():
                autograd.backward(net.loss(gradient))
            trainer.step(2)

    net, twin = Weight(stored, shape=(2, 1)), Weight(stored, shape=(2, 1))
    stock = gluon.Trainer([net.w], name, options)
    advance(net, stock, [1, 3, -2])
    stock.save_states(path)
    twin.w.set_data(net.w.data())
    ours = gluon_mp.Trainer([twin.w], name, {"multi_precision": True})
    ours.load_states(path)
    advance(net, stock, [2, 1])
    advance(twin, ours, [2, 1])
    assert twin.values == approx(net.values, rel=1e-5)


def test_a_stock_trainer_with_one_of_our_optimizers_writes_a_file_that_loads(path):
    net = Weight("bfloat16")
    optimizer = gluon_mp.optimizer.SGD(learning_rate=0.1, momentum=0.5, multi_precision=True)
    stock = gluon.Trainer([net.w], optimizer)
    with autograd.record():
        autograd.backward(net.loss(1))
    stock.step(1)
    stock.save_states(path)
    trainer = sgd(net)
    trainer.load_states(path)
    step(net, trainer, 8)
    assert net.values == [rounded(0.05, "bfloat16")]


def test_a_stored_stock_file_loads():
    """After one step from w = 1 in float16: rate 0.1, momentum 0.5, with a schedule."""
    net = Weight("float16")
    net.w.set_data(nd.array([0.9]))
    trainer = sgd(net, loss_scaler=2)
    with pytest.warns(UserWarning, match="FactorScheduler"):
        trainer.load_states(Path(__file__).with_name("fixtures") / "stock.states")
    step(net, trainer, 8)
    assert net.values == [rounded(0.05, "float16")]


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_stock_files_of_other_pythons_and_with_sparse_states_load(path, protocol):
    momentum = nd.array([[0], [-0.5]]).tostype("row_sparse")
    optimizer = mx.optimizer.SGD(momentum=0.5, learning_rate=0.1)
    Path(path).write_bytes(pickle.dumps(({0: momentum}, optimizer), protocol))
    net = Weight(shape=(2, 1))
    trainer = sgd(net)
    trainer.load_states(path)
    step(net, trainer, 1)
    assert weights(net) == approx([0.9, 0.65])


def test_nothing_that_a_pickle_names_is_run(path, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    net = mlp()
    for content in (Touch(), ({0: Touch()}, mx.optimizer.SGD())):
        Path(path).write_bytes(pickle.dumps(content))
        with pytest.raises(ValueError, match="not a trainer's"):
            sgd(net).load_states(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("has_shapes", [True, False], ids=["today's file", "a release's file"])
@pytest.mark.parametrize("content", ["states", "checkpoint"])
def test_an_imported_model_resumes(content, has_shapes, tmp_path, monkeypatch):
    original = gluon.nn.HybridSequential()
    original.add(gluon.nn.Dense(4), gluon.nn.BatchNorm())
    original.initialize()
    original.hybridize()
    original(x := nd.random.normal(shape=(5, 3)))
    original.export(str(tmp_path / "net"))

    def imported():
        files = str(tmp_path / "net-symbol.json"), ["data"], str(tmp_path / "net-0000.params")
        net = gluon.SymbolBlock.imports(*files)
        return net, gluon_mp.Trainer(net.collect_params(), "adam")

    def train(net, trainer):
        with autograd.record():
            loss = (net(x) * nd.arange(20).reshape(5, 4)).square()
        loss.backward()
        trainer.step(5)
        return [param.data().asnumpy().tolist() for param in net.collect_params().values()]

    (net, trainer), (other, resumed), path = imported(), imported(), tmp_path / "saved"
    assert None in [param.shape for param in net.collect_params().values()]
    train(net, trainer)
    with monkeypatch.context() as patch:
        if not has_shapes:
            patch.setattr("gluon_mp._checkpoint.records.shape_of", lambda param: param.shape)
        trainer.save_states(path) if content == "states" else gluon_mp.save_checkpoint(
            path, net, trainer
        )
    if content == "states":
        for name, param in other.collect_params().items():
            param.set_data(net.collect_params()[name].data())
        resumed.load_states(path)
    else:
        gluon_mp.load_checkpoint(path, other, resumed)
    assert train(other, resumed) == train(net, trainer)
