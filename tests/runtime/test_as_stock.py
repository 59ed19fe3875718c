"""Gluon code cannot tell that we are there: each way of touching an array works as in stock."""

import copy
import gc
import resource
import signal
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from gluon_mp._mxnet.buffers import host_view
from gluon_mp._runtime import patch_table
from gluon_mp._runtime.state import runtime
from tests.support import Model, floats, sequence

LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])
MODES = {
    "eager": None,
    "hybridized": {},
    "static": {"static_alloc": True, "static_shape": True},
}


@pytest.fixture(params=MODES)
def start(request, dtype, lowering):
    """Turns AMP on for a model, in each mode."""

    def start(net, level="O1"):
        amp.init(dtype, layout_optimization=True, opt_level=level, loss_scale=1)
        amp.prepare(net)
        if MODES[request.param] is not None:
            net.hybridize(**MODES[request.param])
        return net

    return start


def ones(units=1, inputs=1, **options):
    layer = nn.Dense(units, in_units=inputs, use_bias=False, **options)
    layer.initialize(mx.init.One())
    return layer


def backward(net, value=3.0):
    with autograd.record():
        y = net(nd.array([[value]]))
    y.backward()


@LEVELS
def test_a_layer_that_is_frozen_and_thawed_learns_again(start, level):
    net = start(sequence(ones(), ones()), level)
    for request, value in (("write", 2), ("null", 3), ("write", 4), ("add", 5), ("write", 6)):
        net[0].weight.grad_req = request
        for _ in range(2):
            backward(net, value)
        if request != "null":
            assert floats(net[0].weight.grad()) == value * (2 if request == "add" else 1)


@LEVELS
@pytest.mark.parametrize("before", ["write", "add", "null"])
@pytest.mark.parametrize("asked, expected", [("add", 6), ("write", 3)])
def test_attach_grad_on_a_weight_decides_where_its_gradient_goes(
    start, level, before, asked, expected
):
    net = start(sequence(ones(), ones()), level)
    net[0].weight.grad_req = before
    backward(net)
    weight = net[0].weight.data()
    weight.attach_grad(asked)
    backward(net)
    backward(net)
    assert floats(weight.grad) == expected


def test_attach_grad_from_before_amp_is_honoured(start):
    net = ones()
    weight = net.weight.data()
    weight.attach_grad("add")
    start(net)
    backward(net)
    backward(net)
    assert floats(weight.grad) == 6


@LEVELS
def test_one_row_that_changes_inside_a_bulk_is_seen(start, level):
    net, x = start(ones(64, 64), level), nd.ones((1, 64))
    net(x).wait_to_read()
    with mx.engine.bulk(100):
        found = []
        for value in (2, 3):
            net.weight.data()[37] = value
            found.append(net(x))
    assert [y[0, 37].asscalar() for y in found] == [128, 192]


def test_a_weight_that_is_written_through_dlpack_is_seen(start, monkeypatch):
    monkeypatch.setattr(runtime, "trusts_versions", True)  # an alias ends that for the process
    net, x = start(ones()), nd.ones((1, 1))
    alias = nd.from_dlpack(net.weight.data().to_dlpack_for_write())
    for value in (2, 3):
        net(x).wait_to_read()
        alias[:] = value
        alias.wait_to_read()
        assert net(x).asscalar() == value


def write_by_slice(param):
    param.data()[:] = 0


def write_by_numpy(param):
    param.data()[:] = np.zeros(param.shape, "float32")


def write_by_view(param):
    view = param.data().reshape(-1)
    view *= 0


def write_by_set_data(param):
    param.set_data(nd.zeros(param.shape))


WRITES = pytest.mark.parametrize(
    "write", [write_by_slice, write_by_numpy, write_by_view, write_by_set_data]
)


@LEVELS
@WRITES
def test_a_shared_weight_that_is_set_within_a_recording_is_seen(start, level, write):
    layer = ones()
    start(layer, level)
    for _ in range(2):
        layer.weight.set_data(nd.ones((1, 1)))
        with autograd.record():
            assert layer(layer(nd.ones((1, 1)))).asscalar() == 1
            with autograd.pause():
                write(layer.weight)
            assert layer(nd.ones((1, 1))).asscalar() == 0


@WRITES
def test_a_write_does_not_overtake_the_work_before_it(dtype, write):
    def forward(F, x, layer):
        y = layer(x)
        write(layer.weight)
        return y

    amp.init(dtype)
    assert Model(forward, ones())(nd.ones((1, 1))).asscalar() == 1


def test_a_waiting_result_keeps_the_mode_that_it_was_asked_in(dtype):
    def forward(F, x, layer):
        y = layer(x)
        with autograd.pause():
            still = y * 5
        with autograd.predict_mode():
            whole = F.Dropout(y, 0.99)
        return still + whole

    amp.init(dtype)
    layer = ones()
    with autograd.record():
        y = Model(forward, layer)(nd.ones((1, 1)))
    y.backward()
    assert (y.asscalar(), layer.weight.grad().asscalar()) == (6, 1)


def test_a_view_of_a_waiting_result_shares_its_memory(dtype):
    def forward(F, x, layer):
        y = layer(x)
        view = y.reshape((2, 2))
        view[0] = 7
        return y

    amp.init(dtype)
    assert Model(forward, ones(4))(nd.ones((1, 1))).asnumpy().tolist() == [[7, 7, 1, 1]]


def test_a_waiting_result_looks_like_any_array(dtype):
    def forward(F, x, layer):
        y = layer(x)
        seen.extend([y.shape, y.ndim, y.size, len(y), y.dtype, y.context, y.stype, y.__class__])
        seen.extend([repr(y), copy.deepcopy(y).asnumpy().tolist(), y.astype("int32").dtype])
        return y

    net, seen = Model(forward, ones(2)), []
    net(nd.ones((3, 1)))
    expected, seen = seen, []
    amp.init(dtype)
    assert type(net(nd.ones((3, 1)))) is nd.NDArray and seen == expected


def test_backward_from_one_eager_output_leaves_the_other_heads_gradient(dtype):
    net = Model(lambda F, x, trunk, a, b: (a(h := trunk(x)), b(h)), ones(), ones(), ones())
    amp.init(dtype)
    with autograd.record():
        first, second = net(nd.array([[2.0]]))
    first.backward(nd.array([[3.0]]), retain_graph=True)
    assert [floats(layer.weight.grad()) for layer in net.layers] == [6, 6, 0]
    second.backward(nd.array([[5.0]]))
    assert [floats(layer.weight.grad()) for layer in net.layers] == [10, 6, 10]


def test_a_result_that_is_read_under_pause_is_still_recorded(dtype):
    def forward(F, x, layer):
        y = layer(x)
        with autograd.pause():
            y.asnumpy()
        return y

    net = Model(forward, ones())
    amp.init(dtype)
    backward(net)
    assert floats(net.layers[0].weight.grad()) == 3


def test_a_first_eager_call_rounds_as_the_later_ones_do(dtype):
    net = sequence(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(5), nn.Dense(2))
    net.initialize()
    amp.init(dtype)
    x = nd.random.normal(shape=(2, 3, 5, 5))
    np.testing.assert_array_equal(net(x).asnumpy(), net(x).asnumpy())


@pytest.mark.real_sizes
def test_a_small_eager_product_runs_as_stocks_and_a_large_one_does_not(dtype):
    layer = nn.Dense(256, in_units=256)
    layer.initialize()
    inputs = [nd.random.normal(shape=(rows, 256)) for rows in (2, 256)]
    expected = [layer(x).asnumpy() for x in inputs]
    amp.init(dtype)
    assert [(layer(x).asnumpy() == y).all() for x, y in zip(inputs, expected, strict=True)] == [
        1,
        0,
    ]


def test_a_setting_that_changes_at_every_call_stops_being_compiled(dtype):
    net = Model(lambda F, x, layer: layer(x) * factor, ones())
    amp.init(dtype)
    for factor in range(100):
        assert net(nd.ones((1, 1))).asscalar() == factor
    assert len(gluon_mp._runtime.state.runtime.eager_models) < 30


@LEVELS
def test_stocks_trainer_and_operators_update_16_bit_weights(start, level, recwarn):
    net = start(ones(), level)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25, "momentum": 0.5})
    for _ in range(2):
        backward(net, 1)
        trainer.step(1)
    weight = net.weight.data()
    assert floats(weight) == 1 - 0.25 - 0.375
    nd.sgd_update(weight, net.weight.grad(), lr=0.125, out=weight)
    assert floats(weight) == 0.25
    is_bfloat16 = gluon_mp.asnumpy(weight).dtype.name == "bfloat16"
    assert any("gluon_mp.Trainer" in str(w.message) for w in recwarn) == is_bfloat16


@LEVELS
def test_an_operator_hook_sees_stocks_layers(dtype, level):
    def names_seen():
        seen = []
        net.register_op_hook(lambda name, op, array: seen.append((name, op)))
        net(nd.ones((1, 1))).wait_to_read()
        return seen

    net = sequence(ones(activation="relu"), ones())
    net.hybridize()
    expected = names_seen()
    amp.init(dtype, opt_level=level)
    amp.prepare(net)
    with pytest.warns(UserWarning, match="register_op_hook"):
        assert names_seen() == expected != []


def test_a_model_that_stock_has_fused_says_why_it_stays_float32():
    net, x = sequence(nn.Conv2D(4, 1), nn.Activation("relu")), nd.ones((1, 4, 2, 2))
    net.initialize()
    expected = net(x).asnumpy()
    net.optimize_for(x, backend="MKLDNN")
    amp.init("bfloat16")
    with pytest.warns(UserWarning, match="optimize_for"):
        np.testing.assert_allclose(net(x).asnumpy(), expected, atol=1e-6)


def test_explain_leaves_a_trainer_its_watch_on_the_statistics():
    net = sequence(ones(2), nn.BatchNorm(in_channels=2))
    net[1].initialize()
    trainer = gluon_mp.Trainer(net.collect_params(), "sgd", max_grad_norm=1)
    amp.explain(net, nd.ones((2, 1)))
    backward(net, np.nan)
    assert not trainer.step(1)
    assert net[1].running_var.data().asnumpy().tolist() == [1, 1]


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("largest", ["-symbol.json", "-0000.params"])
def test_an_export_that_does_not_fit_leaves_both_old_files(tmp_path, mixed, largest):
    net = ones(1 if largest.endswith("json") else 2000)
    net.hybridize()
    amp.init("bfloat16", opt_level="O1" if mixed else "O0")
    net(nd.ones((1, 1)))
    net.export(str(tmp_path / "net"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    net.weight.set_data(net.weight.data() * 2)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (len(before[tmp_path / f"net{largest}"]) - 30, limits[1])
    )
    try:
        with pytest.raises(OSError):
            net.export(str(tmp_path / "net"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def patched():
    table = *patch_table.MIXED, *patch_table.MODULES, *patch_table.TRAINERS
    return {(id(owner), name): getattr(owner, name) for owner, name, _ in table}


def test_each_patch_goes_with_its_last_owner():
    gc.collect()
    originals = patched()
    assert not any(
        hasattr(value, "__wrapped__") and "gluon_mp" in value.__code__.co_filename
        for value in originals.values()
    )
    amp.init("bfloat16", adopt_trainers=True)
    assert all(value is not originals[key] for key, value in patched().items())
    layer = copy.deepcopy(gluon_mp.cast(sequence(ones()), "bfloat16"))[0]
    trainer = gluon_mp.Trainer(ones().collect_params(), "sgd", max_grad_norm=1)
    amp.reset()
    assert layer(nd.ones((1, 1))).asscalar() == 1
    del layer
    gc.collect()
    assert {key[1] for key, value in patched().items() if value is not originals[key]} == {
        "data",
        "set_data",
    }
    del trainer
    gc.collect()
    assert all(value is originals[key] for key, value in patched().items())


def test_a_patch_that_another_library_has_wrapped_is_not_torn_off(monkeypatch):
    amp.init("bfloat16")
    ours = gluon.Block.__call__

    def theirs(block, *args):
        return ours(block, *args) + 1

    with monkeypatch.context() as patch:
        patch.setattr(gluon.Block, "__call__", theirs)
        amp.reset()
        assert ones()(nd.ones((1, 1))).asscalar() == 2
    amp.init("bfloat16")
    amp.reset()
    assert gluon.Block.__call__ is ours.__wrapped__


def test_old_pickles_still_resolve():
    assert sys.modules["gluon_mp.optimizer._state"].State
    assert sys.modules["gluon_mp.optimizer._mixin"]._unpickle


def test_a_result_that_is_kept_before_an_exception_has_its_value(dtype):
    kept = []

    def forward(F, x, layer):
        kept.append(layer(x))
        raise KeyError

    amp.init(dtype)
    x = nd.ones((1, 1))
    with pytest.raises(KeyError):
        Model(forward, ones())(x)
    x[:] = 0
    assert kept[0].asscalar() == 1


@LEVELS
def test_each_call_in_a_recording_may_have_a_backward_pass_of_its_own(start, level):
    net = start(sequence(ones(), ones()), level)
    for _ in range(3):
        with autograd.record():
            results = [net(nd.full((1, 1), value)) for value in (2, 3)]
        for y, value in zip(results, (2, 3), strict=True):
            y.backward()
            assert floats(net[0].weight.grad()) == value


def test_threads_may_make_the_first_call_together():
    program = """
import threading
from gluon_mp._native import program
gate, cores = threading.Barrier(8), []
def first():
    gate.wait()
    cores.append(id(program.core()))
threads = [threading.Thread(target=first) for _ in range(8)]
[t.start() for t in threads], [t.join() for t in threads]
assert len(cores) == 8 and len(set(cores)) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_a_weight_in_shared_memory_is_read_anew_at_each_call():
    shared = mx.Context("cpu_shared", 0)
    net = nn.Dense(1, in_units=1, use_bias=False, weight_initializer="ones")
    net.initialize(ctx=shared)
    net.hybridize()
    amp.init("bfloat16")
    x, values = nd.ones((1, 1), shared), host_view(net.weight.data())
    assert net(x).asscalar() == net(x).asscalar() == 1
    values[:] = 2  # as another process would, unseen by this one's engine
    assert net(x).asscalar() == 2


def test_a_gradient_that_is_attached_while_amp_is_off_is_followed():
    net, x = sequence(ones(), ones()), nd.ones((1, 1))
    net.hybridize()
    trainer = gluon_mp.Trainer(net.collect_params(), "sgd", max_grad_norm=1)

    def two_passes():
        amp.init("bfloat16")
        for _ in range(2):
            with autograd.record():
                net(x).backward()
        amp.reset()
        return net[0].weight.data().grad.asscalar()

    assert two_passes() == 1
    net[0].weight.data().attach_grad("add")
    assert two_passes() == 2 and trainer


def test_a_new_layer_can_share_parameters_that_have_been_cast(dtype):
    amp.init(dtype, opt_level="O2")
    first = amp.prepare(nn.Dense(1, in_units=1, weight_initializer="ones"))
    first.initialize()
    second = nn.Dense(1, in_units=1, params=first.params)
    assert second.weight is first.weight and second(nd.full((1, 1), 3)).asscalar() == 3
