"""A deferred result is an ordinary array, and is computed from the values that it was given."""

import os
import subprocess
import sys
import threading

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._native import loader
from gluon_mp._runtime import lazy
from gluon_mp._runtime.frontends.eager import trace
from tests.support import Model, floats

SHAPE = (2, 1, 1, 4)


def doubling():
    """A convolution, which is deferred at any size."""
    layer = nn.Conv2D(1, 1, in_channels=1, use_bias=False)
    layer.initialize(mx.init.Constant(2))
    return layer


def in_block(act, x=None):
    """What `act(result, x, layer)` returns, called while the result is still deferred."""

    def forward(F, x, layer):
        result = layer(x)
        assert lazy.is_deferred(result)
        return act(result, x, layer)

    amp.init("bfloat16")
    return Model(forward, doubling())(nd.ones(SHAPE) if x is None else x)


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_a_deferred_result_is_assigned_to_a_slice(lowering):
    def act(h, x, layer):
        buffer = nd.zeros((2, 2, 1, 4))
        buffer[:, :1] = h
        return buffer

    assert floats(in_block(act)).sum(axis=(0, 2, 3)).tolist() == [16, 0]


def test_a_deferred_result_is_of_stocks_class_and_is_copied_by_array(lowering):
    def act(h, x, layer):
        assert type(h) is nd.NDArray and not hasattr(h, "no_such_name")
        copy = nd.array(h)
        h[:] = 0
        return copy

    assert (floats(in_block(act)) == 2).all()


def test_attach_grad_works_while_work_is_deferred(lowering):
    def act(h, x, layer):
        for array in nd.ones(3), x:
            array.attach_grad()
        return h + x

    x = nd.ones(SHAPE)
    with autograd.record():
        y = in_block(act, x)
    y.backward()
    assert (floats(x.grad) == 1).all()  # the convolution came before, and does not reach it


def by_operator(x):
    nd.elemwise_add(x, x, out=x)


def by_copy(x):
    x[:] = np.full(x.shape, 5, "float32")


def by_bulk(x):
    with mx.engine.bulk(10):
        x += 1
        x[:] = np.full(x.shape, 5, "float32")


def by_kvstore(x):
    store = mx.kv.create("local")
    store.init(0, nd.zeros(x.shape))
    store.pull(0, out=x)


def by_executor(x):
    with amp.autocast(False):
        executor = (mx.sym.var("a") * 7).bind(mx.cpu(), {"a": nd.ones(x.shape)}, {"a": x})
        executor.forward(is_train=True)
        executor.backward(nd.ones(x.shape))


def by_dlpack(x):
    alias = nd.from_dlpack(x.to_dlpack_for_write())
    alias[:] = 5
    alias.wait_to_read()


@pytest.mark.parametrize("caller", [in_thread, lambda write: write()], ids=["other", "own"])
@pytest.mark.parametrize("target", ["input", "weight"])
@pytest.mark.parametrize(
    "write", [by_operator, by_copy, by_bulk, by_kvstore, by_executor, by_dlpack]
)
def test_no_writer_overtakes_deferred_work(write, target, caller, lowering):
    def act(h, x, layer):
        array = x if target == "input" else layer.weight.data()
        caller(lambda: write(array))
        later = layer(x)
        return h, later, x * layer.weight.data()

    first, later, expected = map(floats, in_block(act))
    assert (first == 2).all() and (expected != 2).all()
    np.testing.assert_array_equal(later, expected)


@pytest.mark.skipif(bool(loader.absence()), reason="without the core, a rounded copy is read")
@pytest.mark.parametrize("grad_req", ["write", "null"])
def test_backward_reads_a_weight_that_was_written_while_work_was_deferred(grad_req):
    """As a program does that binarises a weight, applies it, and puts the real one back."""

    def forward(F, x, layer):
        h = layer(x)
        in_thread(lambda: by_copy(layer.weight.data()))
        return h

    for _ in "stock", "AMP":
        layer, x = doubling(), nd.ones(SHAPE)
        layer.weight.grad_req = grad_req
        x.attach_grad()
        with autograd.record():
            y = Model(forward, layer)(x)
        y.backward()
        assert (floats(y) == 2).all() and (floats(x.grad) == 5).all()
        assert grad_req == "null" or floats(layer.weight.grad()).item() == 8
        amp.init("bfloat16")


def test_a_view_that_is_written_while_work_is_deferred_keeps_its_offset(lowering):
    whole = nd.arange(16).reshape((4, *SHAPE[1:]))
    view, layers = whole[2:], []
    view.attach_grad()

    def act(h, x, layer):
        layers.append(layer)
        in_thread(lambda: by_operator(whole[:2]))
        return h

    with autograd.record():
        y = in_block(act, view)
    y.backward()
    assert floats(y).ravel().tolist() == list(range(16, 32, 2))
    assert floats(layers[0].weight.grad()).item() == sum(range(8, 16))


def test_an_iterator_that_reuses_its_batches_does_not_overtake(tmp_path, lowering):
    np.savetxt(tmp_path / "rows.csv", np.repeat(np.arange(1, 41), 4).reshape(-1, 4), delimiter=",")
    batches = mx.io.CSVIter(data_csv=str(tmp_path / "rows.csv"), data_shape=SHAPE[1:], batch_size=2)

    def act(h, x, layer):
        for _ in range(12):
            batches.next().data[0].wait_to_read()
        return h

    assert floats(in_block(act, batches.next().data[0]))[:, 0, 0, 0].tolist() == [2, 4]


def test_a_write_during_the_launch_does_not_overtake(monkeypatch):
    launch, x = trace.launch, nd.ones(SHAPE)

    def late(*args, **kwargs):
        in_thread(lambda: by_copy(x))
        return launch(*args, **kwargs)

    monkeypatch.setattr(trace, "launch", late)
    assert (floats(in_block(lambda h, x, layer: h, x)) == 2).all()


def test_another_thread_reads_a_deferred_result_under_its_own_scopes(lowering):
    def read(h, found):
        with amp.autocast(False):
            found.append(floats(h))

    def act(h, x, layer):
        found = []
        in_thread(lambda: read(h, found))
        return found

    (found,) = in_block(act, nd.full(SHAPE, 1 + 2**-12))
    assert (found == 2).all()


@pytest.mark.parametrize("engine", ["NaiveEngine", "ThreadedEngine"])
def test_writes_are_seen_on_each_of_mxnets_engines(engine):
    program = (
        "import gluon_mp\n"
        "from tests.runtime.frontends.test_lazy_values import *\n"
        "act = lambda h, x, layer: (in_thread(lambda: by_operator(x)), h)[1]\n"
        "print(floats(in_block(act)).max())"
    )
    environment = {**os.environ, "MXNET_ENGINE_TYPE": engine}
    found = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=120)
    assert found.split() == [b"2.0"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, mx.MXNetError])
def test_an_error_on_leaving_record_turns_both_modes_off(error, monkeypatch, lowering):
    def fail(*args, **kwargs):
        raise error("in the launch")

    amp.init("bfloat16")
    weight = nd.full((1, 1, 1, 1), 2)
    weight.attach_grad()
    with monkeypatch.context() as patch, pytest.raises(error), autograd.record():
        y = nd.Convolution(nd.ones(SHAPE), weight, kernel=(1, 1), num_filter=1, no_bias=True)
        patch.setattr(trace, "launch", fail)
    assert not autograd.is_recording() and not autograd.is_training()
    y.backward()  # the launch is tried again, in the mode that it was asked in
    assert (floats(y) == 2).all() and floats(weight.grad).item() == 8


def test_verify_changes_the_policy_of_its_own_thread_only():
    amp.init("bfloat16")
    other, found = doubling(), set()

    def forward(F, x, layer):
        in_thread(lambda: found.add(floats(other(nd.full(SHAPE, 1 + 2**-12))).max()))
        return layer(x)

    amp.verify(Model(forward, doubling()), nd.random.normal(shape=SHAPE))
    assert found == {2}


@pytest.mark.parametrize("shape", [(3, -1), (3, 2), (3, 3)])
def test_a_deferred_result_refuses_a_shape_of_another_size(shape):
    def act(h, x, layer):
        with pytest.raises((ValueError, mx.MXNetError), match=r"(?i)reshape"):
            h.reshape(shape)
        return h

    assert (floats(in_block(act)) == 2).all()


def test_nested_blocks_on_a_deferred_result_restore_the_default_device():
    layer, inner = doubling(), nn.HybridSequential()
    layer.collect_params().reset_ctx(mx.cpu(1))
    inner.add(nn.Activation("relu"))

    class Outer(nn.Block):
        def forward(self, x):
            return inner(layer(x))

    amp.init("bfloat16")
    with mx.cpu(2):
        assert Outer()(nd.ones(SHAPE, mx.cpu(1))).context == mx.cpu(1)
        assert mx.current_context() == mx.cpu(2)
