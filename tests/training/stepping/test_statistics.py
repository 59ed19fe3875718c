import numpy as np
import pytest
from mxnet import autograd, gluon, nd, sym

import gluon_mp
from gluon_mp import amp
from tests.training.helpers import INF, TWO, batch, fit, mlp, weights


@pytest.fixture(autouse=True)
def bfloat16(stock_mxnet):
    amp.init("bfloat16")


def normed(ctx=None):
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(2, in_units=3), gluon.nn.BatchNorm(in_channels=2))
    net.initialize(ctx=ctx)
    return net


def trainer_for(net, select=None):
    return gluon_mp.Trainer(net.collect_params(select), "sgd", loss_scaler="none")


def backward(net, factor=1.0, loss_factor=1.0, contexts=TWO[:1]):
    with autograd.record():
        losses = [net(nd.array(batch(0)[0] * factor, ctx)) ** 2 * loss_factor for ctx in contexts]
    autograd.backward(losses)


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("select", [None, ".*(weight|bias|gamma|beta)", ".*(weight|bias)"])
def test_a_skipped_step_restores_running_statistics(hybridize, select, lowering):
    net = mlp(ctx=TWO)
    net.hybridize(hybridize)
    trainer = trainer_for(net, select)
    backward(net, np.nan, contexts=TWO)
    assert not trainer.step(1)
    assert net[1].running_var.data(TWO[1]).asnumpy().tolist() == [1] * 4
    fit(net, trainer, [0, 1])
    before = [weights(net, device) for device in (0, 1)]
    assert net[1].running_var.data(TWO[1]).asnumpy().tolist() != [1] * 4
    for _ in range(2):
        backward(net, INF, contexts=TWO)
        assert not trainer.step(1)
    np.testing.assert_array_equal(before, [weights(net, device) for device in (0, 1)])


def test_statistics_are_restored_with_amp_off(stored):
    amp.reset()
    net = mlp(stored)
    trainer = trainer_for(net)
    fit(net, trainer, [0])
    before = weights(net)
    backward(net, loss_factor=INF)
    assert not trainer.step(1)
    np.testing.assert_array_equal(weights(net), before)


def test_an_imported_model_is_protected_too():
    source = normed()
    data = sym.var("data")
    net = gluon.SymbolBlock(source(data), data)
    for name, param in net.collect_params().items():
        param.shape = source.collect_params()[name].shape
        param.initialize("ones")
    trainer, before = trainer_for(net), weights(net)
    backward(net, INF)
    assert not trainer.step(1)
    np.testing.assert_array_equal(weights(net), before)


def test_all_micro_batches_are_undone_while_another_trainer_steps():
    slow, fast = normed(), normed()
    slow.collect_params().setattr("grad_req", "add")
    slow_trainer, fast_trainer = trainer_for(slow), trainer_for(fast)
    before = weights(slow)
    for factor in (1, INF, 1):
        backward(slow, factor)
        backward(fast)
        assert fast_trainer.step(1)
    kept = weights(fast)
    assert not slow_trainer.step(1)
    np.testing.assert_array_equal(weights(slow), before)
    np.testing.assert_array_equal(weights(fast), kept)


@pytest.mark.parametrize("select", [None, ".*(weight|bias|gamma|beta)"])
@pytest.mark.parametrize("factor", [1, INF])
def test_another_trainers_statistics_are_only_restored_if_ruined(select, factor):
    mine, other = normed(), normed()
    trainer, _other_trainer = trainer_for(mine, select), trainer_for(other, select)
    backward(other, factor)
    moved = other[1].running_var.data().asnumpy()
    backward(mine, INF)
    assert not trainer.step(1)
    expected = moved if factor == 1 else [1, 1]
    np.testing.assert_array_equal(other[1].running_var.data().asnumpy(), expected)


@pytest.mark.parametrize("stepped", [False, True])
def test_a_value_that_the_user_has_set_stays(stepped):
    net = normed()
    trainer = trainer_for(net)
    backward(net)
    if stepped:
        trainer.step(1)
    net[1].running_var.set_data(nd.array([5, 6]))
    backward(net, INF)
    assert not trainer.step(1)
    assert net[1].running_var.data().asnumpy().tolist() == [5, 6]


def test_a_new_trainer_does_not_undo_the_training_before_it():
    net = normed()
    fit(net, gluon.Trainer(net.collect_params(), "sgd"), [0, 1], scale_loss=False)
    trainer, before = trainer_for(net), weights(net)
    backward(net, INF)
    assert not trainer.step(1)
    np.testing.assert_array_equal(weights(net), before)


def test_frozen_weights_are_not_copied(monkeypatch):
    net = normed()
    net[0].weight.grad_req = "null"
    shapes, empty = [], nd.empty
    monkeypatch.setattr(nd, "empty", lambda *args: shapes.append(args[0]) or empty(*args))
    backward(net)
    assert (2,) in shapes and (2, 3) not in shapes


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("name", ["bias", "offset", "running_mean"])
def test_a_skipped_step_keeps_a_write_to_a_frozen_vector_of_any_name(name, hybridize):
    class Shifted(gluon.nn.Dense):
        def hybrid_forward(self, F, x, weight, shift):
            return F.broadcast_add(super().hybrid_forward(F, x, weight), shift)

    net = Shifted(2, in_units=3, use_bias=False)
    net.shift = net.params.get(name, shape=2, grad_req="null", init="zeros")
    net.initialize()
    net.hybridize(hybridize)
    trainer = gluon_mp.Trainer(net.collect_params(), "sgd", max_grad_norm=1)
    with autograd.record():
        loss = net(nd.ones((1, 3))) * INF
    loss.backward()
    net.shift.data()[:] = 7
    assert not trainer.step(1)
    assert (net.shift.data().asnumpy() == 7).all()


def test_a_batch_norm_in_two_hybridized_blocks_is_restored_to_the_start_of_the_step():
    whole = normed()
    part = gluon.nn.HybridSequential()
    part.add(whole[0], whole[1], gluon.nn.BatchNorm(in_channels=2))
    part[2].initialize()
    whole.hybridize(), part.hybridize()
    trainer = trainer_for(whole)
    for nets in [whole], [whole, part], [part, whole], [whole], [whole]:
        before = weights(whole)
        for net in nets:
            backward(net, INF)
        assert not trainer.step(1)
        np.testing.assert_array_equal(weights(whole), before)
        backward(whole)
        assert trainer.step(1)


@pytest.mark.parametrize("after_convolution", [False, True])
def test_undeclared_statistics_of_an_eager_batch_norm_are_restored(after_convolution):
    class Norm(gluon.Block):
        def __init__(self):
            super().__init__()
            self.layer = gluon.nn.Conv1D(2, 1) if after_convolution else gluon.nn.Activation("relu")
            for name, request in zip("gbmv", ["write", "write", "null", "null"], strict=True):
                self.params.get(name, shape=2, init="ones", grad_req=request)

        def forward(self, x):
            arrays = [param.data() for param in self.params.values()]
            return nd.BatchNorm(self.layer(x) + x, *arrays, fix_gamma=False)

    net = Norm()
    net.initialize()
    trainer = trainer_for(net)
    with autograd.record():
        loss = net(nd.full((3, 2, 4), np.nan)) ** 2
    loss.backward()
    assert not trainer.step(1)
    assert [param.data().asnumpy().tolist() for param in net.params.values()] == [[1, 1]] * 4
