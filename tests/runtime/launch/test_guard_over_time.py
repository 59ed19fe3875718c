"""The guard analyses a model again when its data or its weights change."""

import copy
import pickle
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import gluon_mp
from gluon_mp import amp
from gluon_mp._mxnet.storage import write_count
from gluon_mp._runtime.launch import guard
from tests.runtime.launch.test_guard import PRICES, kept, normal, pricer, probes, trained_on  # noqa: F401
from tests.support import Model, error, floats, initialize, sequence

pytestmark = [pytest.mark.filterwarnings("ignore:gluon_mp. keeping"), pytest.mark.no_size_threshold]
# ruff: noqa: F811

FIRST_BATCHES = {
    "noise": normal((32, 8)),
    "missing values": nd.full((32, 8), np.nan),
}
COORDINATES = normal((32, 8), 3.7, 0.001)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("first", FIRST_BATCHES)
def test_real_data_is_judged_after_a_warm_up_that_was_not_constant(first, hybrid):
    net = pricer()
    expected = trained_on(net, PRICES)
    amp.init("bfloat16")
    net.hybridize(hybrid)
    for _ in range(3):
        trained_on(net, FIRST_BATCHES[first])
    assert error(trained_on(net, PRICES), expected) < 0.02


def test_an_offset_that_is_no_larger_than_the_warm_up_is_found_too(hybrid):
    net = pricer()
    expected = trained_on(net, COORDINATES)
    amp.init("bfloat16")
    net.hybridize(hybrid)
    trained_on(net, normal((32, 8)))
    net(COORDINATES).wait_to_read()
    assert error(trained_on(net, COORDINATES), expected) < 0.02


def test_a_long_run_is_judged_once_and_still_notices_other_data(probes):
    net = pricer()
    amp.init("bfloat16")
    net.hybridize()
    for seed in range(100):
        net(normal((8, 8), seed=seed))
    assert len(probes) == 1
    for _ in range(32):
        net(PRICES)
    assert len(probes) == 2 and 0 in kept(net)


def test_a_batch_of_one_does_not_settle_it_for_larger_ones(hybrid):
    net, x = pricer(), normal((32, 8), 0, 0.1) + nd.arange(8) * 100
    expected = trained_on(net, x)
    amp.init("bfloat16")
    net.hybridize(hybrid)
    trained_on(net, x[:1])
    assert error(trained_on(net, x), expected) < 0.02


@pytest.mark.parametrize("features", [1, 3])
def test_one_forecast_from_a_time_stamp_is_right(features, dtype, hybrid):
    net, x = (
        nn.Dense(1, in_units=features),
        nd.full((1, features), 1.7e9) + nd.arange(features) * 999,
    )
    net.initialize(mx.init.Constant(2.0**-17))
    net.bias.set_data(nd.array([3 - 1.7e9 * 2.0**-17 * features]))
    expected = floats(net(x))
    amp.init(dtype)
    net.hybridize(hybrid)
    assert error(floats(net(x)), expected) < 0.02


def untrained_and_trained():
    """Two models for rows of years. The second's bias takes the offset away."""
    nets = [sequence(nn.Dense(16, "tanh", in_units=8), nn.Dense(4, in_units=16)) for _ in range(2)]
    x = normal((1, 8)) + nd.arange(8) * 300
    for net in nets:
        net.initialize(mx.init.Xavier())
    nets[1][0].bias.set_data(-nd.dot(nets[1][0].weight.data(), nd.arange(8) * 300))
    return *nets, x, floats(nets[1](x))


@pytest.mark.parametrize("how", ["load_parameters", "set_data"])
def test_other_weights_are_judged_again(how, hybrid, tmp_path):
    net, trained, x, expected = untrained_and_trained()
    amp.init("bfloat16")
    net.hybridize(hybrid)
    floats(net(x))
    if how == "load_parameters":
        trained_on(net, x)
        trained.save_parameters(str(tmp_path / "weights"))
        net.load_parameters(str(tmp_path / "weights"))
    else:
        for old, new in zip(*(n.collect_params().values() for n in (net, trained)), strict=True):
            old.set_data(new.data())
    assert kept(net) == []
    assert error(floats(net(x)), expected) < 0.02


def as_module(net, shape):
    module = mx.mod.Module(net(mx.sym.var("data")), label_names=None)
    module.bind([("data", shape)], for_training=False)
    set_params(module, net, net)
    return module


def set_params(module, names, net):
    values = [param.data() for param in net.collect_params().values()]
    named = dict(zip(names.collect_params(), values, strict=True))
    module.set_params(named, named, allow_extra=True)


def served(module, x):
    module.forward(mx.io.DataBatch([x]), is_train=False)
    return floats(module.get_outputs()[0])


def test_a_module_s_other_weights_are_judged_again():
    net, trained, x, expected = untrained_and_trained()
    amp.init("bfloat16")
    module = as_module(net, x.shape)
    served(module, x)
    set_params(module, net, trained)
    assert error(served(module, x), expected) < 0.02


def test_a_module_that_never_serves_the_size_it_was_bound_for_is_judged_once(probes):
    module = as_module(pricer(), (32, 8))
    amp.init("bfloat16")
    for size in 16, 8, 24, 16:
        served(module, normal((size, 8)))
    assert len(probes) == 1


@pytest.mark.parametrize(("training", "most"), [(True, 1), (False, 8)])
def test_weights_that_are_set_at_each_step_are_not_judged_at_each(training, most, probes):
    net = pricer()
    amp.init("bfloat16")
    net.hybridize()
    for _ in range(40):
        with autograd.pause(train_mode=training):
            net(normal((8, 8)))
        net[0].weight.set_data(net[0].weight.data() * 0.99)
    assert len(probes) <= most


def recurrent(cancels):
    layer = rnn.GRU(8, input_size=2)
    layer.initialize(mx.init.Xavier())
    if cancels:
        layer.l0_i2h_bias.set_data(-nd.dot(layer.l0_i2h_weight.data(), nd.array([0, 1000])))
    return layer


def test_an_eager_recurrent_layer_has_its_own_status_which_is_saved(tmp_path, probes):
    x = normal((3, 1, 2)) + nd.array([0, 1000])
    other, layer, resumed = recurrent(False), recurrent(True), recurrent(False)
    expected = floats(layer(x))
    amp.init("bfloat16")
    floats(other(x))
    assert error(floats(layer(x)), expected) < 0.01
    gluon_mp.save_checkpoint(tmp_path / "run", layer)
    gluon_mp.load_checkpoint(tmp_path / "run", resumed)
    probes.clear()
    assert error(floats(resumed(x)), expected) < 0.01 and not probes


def test_a_guarded_model_can_be_copied_and_its_pickle_names_nothing_of_ours(probes):
    net = pricer()
    amp.init("bfloat16")
    expected = trained_on(net, PRICES)
    pickled, count = pickle.dumps(net), len(probes)
    assert b"gluon_mp." not in pickled
    for clone in copy.deepcopy(net), pickle.loads(pickled):
        with autograd.train_mode():
            assert error(floats(clone(PRICES)), expected) < 0.02 and kept(clone) == [0]
    assert len(probes) == count


def test_it_does_not_swallow_the_error_of_an_earlier_operator():
    def forward(F, x, first, second):
        hidden = first(x)
        hidden.wait_to_read()
        return second(hidden + F.random.normal(0, -1, hidden.shape))

    net = Model(forward, nn.Dense(8, in_units=8), nn.Dense(8, in_units=8))
    net.initialize()
    amp.init("bfloat16")
    with pytest.raises(mx.MXNetError, match="scale"):
        floats(net(normal((8, 8))))


def test_it_does_not_make_a_sparse_input_dense(monkeypatch):
    layer, rows = initialize(nn.Dense(8), PRICES), nd.ones((32, 8)).tostype("csr")
    net = gluon.nn.Lambda(lambda rows, x: layer(x))
    monkeypatch.setattr(nd.sparse.BaseSparseNDArray, "asnumpy", lambda x: pytest.fail("made dense"))
    amp.init("bfloat16")
    with pytest.warns(UserWarning, match="keeping"):
        floats(net(rows, PRICES))


def test_a_warning_that_is_an_error_leaves_the_status_in_force(hybrid):
    net = pricer()
    expected = trained_on(net, PRICES)
    amp.init("bfloat16")
    net.hybridize(hybrid)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(UserWarning, match="keeping"):
            trained_on(net, PRICES)
        assert error(trained_on(net, PRICES), expected) < 0.02


def test_a_status_that_another_thread_reaches_meanwhile_holds(monkeypatch):
    net = pricer()
    expected = trained_on(net, PRICES)
    amp.init("bfloat16")
    net.hybridize()
    analyse = guard.find_fragile_weights

    def interrupted(*args):
        monkeypatch.setattr(guard, "find_fragile_weights", analyse)
        guard.weight_status.status_of(net[0].weight.data()).raise_to("bfloat16", "float32")
        return analyse(*args)

    monkeypatch.setattr(guard, "find_fragile_weights", interrupted)
    trained_on(net, normal((32, 8)))
    assert error(trained_on(net, PRICES), expected) < 0.02


def test_several_contexts_and_numpy_mode(hybrid):
    contexts = [mx.cpu(0), mx.cpu(1)]
    with mx.util.np_shape(True), mx.util.np_array(True):
        net = sequence(nn.Dense(64), nn.BatchNorm(), nn.Dense(1))
        net.initialize(ctx=contexts)
        batches = [PRICES.as_np_ndarray().as_in_ctx(context) for context in contexts]
        with autograd.train_mode():
            expected = net(batches[0]).asnumpy()
            amp.init("bfloat16")
            net.hybridize(hybrid)
            net(mx.np.random.uniform(size=(32, 8))).wait_to_read()
            for x in batches[::-1]:
                assert error(net(x).asnumpy(), expected) < 0.02


def test_checking_a_large_input_is_no_write_to_it():
    # The core refuses a backward pass if the engine has counted a write to such an input.
    x, layers = normal((64, 8, 32, 32)), [gluon.nn.BatchNorm(), gluon.nn.Conv2D(8, 3)]
    net = initialize(sequence(gluon.nn.Conv2D(8, 1), *layers), x[:1])
    amp.init("bfloat16", target_precision_ops=["Convolution"])
    net.hybridize()
    x.wait_to_read()
    before = write_count(x)
    with autograd.record():
        outputs = [net(x) for _ in range(4)]
    autograd.backward(outputs)
    nd.waitall()
    assert write_count(x) == before
