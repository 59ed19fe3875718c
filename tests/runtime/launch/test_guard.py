"""The guard keeps in float32 only the layers whose information rounding would wipe out."""

import gc
import random

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import gluon_mp
from gluon_mp import amp
from gluon_mp._runtime.launch import guard
from gluon_mp._runtime.launch.guard.weight_status import guarded_in
from gluon_mp._runtime.scope import active_policy
from tests.support import Model, error, exact, floats, initialize, sequence

pytestmark = pytest.mark.filterwarnings("ignore:gluon_mp. keeping")


def normal(shape, mean=0.0, deviation=1.0, seed=0):
    return nd.array(np.random.default_rng(seed).normal(mean, deviation, shape))


def pricer(width=64):
    """The example of docs/precision.md."""
    net = sequence(nn.Dense(width), nn.BatchNorm(), nn.Dense(width, "tanh"), nn.Dense(1))
    net.initialize()
    net(nd.ones((2, 8)))
    return net


PRICES = normal((32, 8), 1000)


def trained_on(net, x):
    with autograd.record():
        y = net(x)
    y.backward(exact(y.shape))
    return floats(y)


def kept(net):
    """The layers that the guard keeps, by their places in a sequence."""
    names = guarded_in(net, active_policy())
    return [i for i, layer in enumerate(net) if not layer.collect_params().keys().isdisjoint(names)]


@pytest.fixture
def probes(monkeypatch):
    """A list that grows each time the guard analyses a model."""
    found, analyse = [], guard.find_fragile_weights
    monkeypatch.setattr(guard, "find_fragile_weights", lambda x: found.append(1) or analyse(x))
    return found


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_inputs_on_a_large_offset_give_float32_s_outputs_and_gradients(
    level, dtype, hybrid, lowering
):
    net, x = pricer(256), normal((1024, 8), 1000)
    expected, gradient = trained_on(net, x), floats(net[2].weight.grad())
    amp.init(dtype, opt_level=level)
    amp.prepare(net).hybridize(hybrid)
    with pytest.warns(UserWarning, match=f"keeping {net[0].name} in float32, because {dtype}"):
        actual = trained_on(net, x)
    assert kept(net) == [0]
    assert error(actual, expected) < 0.02 and error(floats(net[2].weight.grad()), gradient) < 0.02


def test_it_can_be_turned_off(probes):
    net = pricer()
    expected = trained_on(net, PRICES)
    amp.init("bfloat16", guard=False)
    net.hybridize()
    assert error(trained_on(net, PRICES), expected) > 0.5 and not probes


@pytest.mark.no_size_threshold
def test_a_module_is_guarded_once_for_all_its_executors(probes):
    net = pricer()
    module = mx.mod.Module(net(mx.sym.var("data")), label_names=None)
    module.bind([("data", PRICES.shape)])
    values = {name: param.data() for name, param in net.collect_params().items()}
    module.set_params(values, values, allow_extra=True)
    expected = [trained_on(net, x) for x in (PRICES, PRICES[:16])]
    amp.init("bfloat16")
    for x, right in zip((PRICES, PRICES[:16]), expected, strict=True):
        module.forward(mx.io.DataBatch([x]), is_train=True)
        assert error(floats(module.get_outputs()[0]), right) < 0.02
    assert len(probes) == 1


def with_bias(layer, value):
    layer.bias.init = mx.init.Constant(value)
    return layer


def one_column_of_years():
    x = normal((64, 40))
    x[:, 3] = nd.round(x[:, 3] * 2) + 2020
    return [nn.Dense(16), nn.BatchNorm(), nn.Dense(4)], x, [0]


def offset_through_several_layers():
    layers = [nn.Dense(16), nn.Dense(16), nn.Dense(16), nn.BatchNorm(), nn.Dense(4)]
    return layers, PRICES, [0, 1, 2]


def hidden_offset_that_rounding_leaves_constant():
    first = with_bias(nn.Dense(16), 1000)
    return [first, nn.Dense(16), nn.BatchNorm(), nn.Dense(4)], normal((32, 8), 0, 0.5), [1]


def offset_that_is_subtracted():
    layers = [with_bias(nn.Dense(16), 500), nn.HybridLambda(lambda F, x: x - 500), nn.Dense(4)]
    return layers, normal((32, 8)), [0]


def terrain():
    layers = [nn.Conv2D(8, 3), nn.InstanceNorm(), nn.Activation("relu"), nn.Conv2D(2, 1)]
    return layers, normal((1, 1, 20, 20), 3000, 2), [0]


def normalised_windows():
    norm = nn.HybridLambda(lambda F, x: F.broadcast_sub(x, F.mean(x, 0, keepdims=True)))
    return [nn.Conv1D(8, 3, groups=2), norm, nn.Dense(4)], normal((8, 2, 12), 1000), [0]


FRAGILE = [
    one_column_of_years,
    offset_through_several_layers,
    hidden_offset_that_rounding_leaves_constant,
    offset_that_is_subtracted,
    terrain,
    normalised_windows,
]


@pytest.mark.no_size_threshold
@pytest.mark.parametrize("make", FRAGILE)
def test_it_keeps_the_layers_that_need_it_and_no_others(make, hybrid):
    layers, x, fragile = make()
    net = sequence(*layers)
    net.initialize(mx.init.Xavier())
    expected = trained_on(net, x)
    net.hybridize(hybrid)
    amp.init("bfloat16", guard=False)
    assert error(trained_on(net, x), expected) > 0.1
    amp.reset()
    amp.init("bfloat16")
    assert error(trained_on(net, x), expected) < 0.02
    assert kept(net) == fragile


def test_one_served_sample_shows_that_a_trained_layer_cancels_an_offset():
    net = sequence(nn.Dense(16, in_units=8), nn.Activation("tanh"), nn.Dense(4))
    net.initialize(mx.init.Xavier())
    net[0].bias.set_data(-1000 * net[0].weight.data().sum(1))
    expected = floats(net(PRICES[:1]))
    amp.init("bfloat16")
    net.hybridize()
    assert error(floats(net(PRICES[:1])), expected) < 0.02 and kept(net) == [0]


@pytest.mark.parametrize("training", [False, True])
def test_rows_that_are_nearly_alike_matter_only_to_a_model_that_learns_from_them(training):
    net, x = sequence(nn.Dense(16, "tanh"), nn.Dense(4)), normal((32, 8), 0, 0.01) + normal(8, 1)
    initialize(net, x).hybridize()
    amp.init("bfloat16")
    with autograd.pause(train_mode=training):
        net(x)
    assert (0 in kept(net)) == training


@pytest.mark.no_size_threshold
def test_a_recurrent_layer_is_guarded(hybrid):
    layer, x = rnn.GRU(8, input_size=2), normal((6, 4, 2), 1000)
    layer.initialize(mx.init.Xavier())
    layer.l0_i2h_bias.set_data(-1000 * layer.l0_i2h_weight.data().sum(1))
    expected = trained_on(layer, x)
    amp.init("bfloat16")
    layer.hybridize(hybrid)
    assert error(trained_on(layer, x), expected) < 0.01


@pytest.mark.no_size_threshold
def test_layers_that_would_overflow_float16_are_kept(hybrid, lowering):
    layers = [nn.Dense(16, "relu") for _ in range(3)]
    net, x = (
        sequence(*layers, nn.LayerNorm(), nn.Dense(16, "tanh"), nn.Dense(2)),
        normal((8, 8), 0, 1e6),
    )
    expected = trained_on(initialize(net, x), x)
    amp.init("float16")
    net.hybridize(hybrid)
    assert error(trained_on(net, x), expected) < 0.01 and kept(net) == [0, 1, 2]


@pytest.mark.real_sizes
@pytest.mark.parametrize(("pixels", "training"), [("raw", True), ("normalised", False)])
def test_a_deep_untrained_model_keeps_nothing(pixels, training, hybrid, probes):
    net = gluon.model_zoo.vision.get_model("mobilenetv2_0.25")
    net.initialize()
    x = (
        normal((4, 3, 64, 64))
        if pixels == "normalised"
        else nd.random.uniform(0, 255, (4, 3, 64, 64))
    )
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize(hybrid)
    with autograd.pause(train_mode=training):
        net(x).wait_to_read()
    assert probes and not guarded_in(net, active_policy())


@pytest.mark.no_size_threshold
def test_features_that_hardly_vary_are_no_inputs_where_eager_code_is_cut(hybrid):
    def forward(F, x, features, head):
        return head(F.max(features(x), axis=2))

    net, x = Model(forward, nn.Conv2D(16, 1), nn.Dense(4)), nd.random.uniform(shape=(8, 1, 4096, 1))
    initialize(net, x).hybridize(hybrid)
    amp.init("bfloat16")
    trained_on(net, x)
    assert not guarded_in(net, active_policy())


@pytest.mark.no_size_threshold
def test_a_warm_up_does_not_count_and_later_calls_cost_nothing(hybrid, probes):
    net = sequence(nn.Conv2D(4, 3, padding=1), nn.InstanceNorm(), nn.Conv2D(4, 3))
    initialize(net, exact((2, 1, 6, 6))).hybridize(hybrid)
    amp.init("bfloat16")
    for warm_up in nd.zeros, nd.ones:
        trained_on(net, warm_up((2, 1, 6, 6)))
    assert not probes
    trained_on(net, normal((2, 1, 6, 6), 1000))
    count = len(probes)
    for size in 6, 7, 8:
        trained_on(net, normal((size, 1, size, size), 1000))
        net(normal((size, 1, size, size), 1000))
    assert kept(net) == [0] and len(probes) == count


def test_a_layer_that_passed_in_inference_is_judged_again_in_training():
    net, x = sequence(with_bias(nn.Dense(16), 100), nn.BatchNorm(), nn.Dense(4)), normal((32, 8))
    net.initialize()
    net.hybridize()
    amp.init("bfloat16")
    net(x)
    assert kept(net) == []
    trained_on(net, x)
    assert kept(net) == [0]


@pytest.mark.no_size_threshold
def test_eager_models_of_one_structure_have_their_own_statuses():
    amp.init("bfloat16")
    for x, fragile in [(normal((32, 8)), []), (PRICES, [0])] * 2:
        net = pricer()
        trained_on(net, x)
        assert kept(net) == fragile
        del net
        gc.collect()


def test_a_call_that_fails_decides_nothing():
    net = pricer()
    amp.init("bfloat16")
    net.hybridize()
    with pytest.raises(mx.MXNetError):
        floats(net(normal((32, 5))))
    trained_on(net, PRICES)
    assert kept(net) == [0]


@pytest.mark.no_size_threshold
def test_it_changes_no_weight_statistic_or_random_state(hybrid, lowering, probes):
    def forward(F, x, lstm, norm, last):
        noise = F.random.normal(shape=(5, 4, 8))
        return last(F.Dropout(norm(lstm(x + noise)), 0.5))

    def after_a_step(guards):
        net, x = (
            Model(forward, rnn.LSTM(8, 2, dropout=0.5), nn.BatchNorm(), nn.Dense(3)),
            exact((5, 4, 8)),
        )
        initialize(net, x).hybridize(hybrid)
        amp.init("bfloat16", guard=guards)
        mx.random.seed(1), np.random.seed(1), random.seed(1)
        y = trained_on(net, x)
        values = [floats(param.data()) for param in net.collect_params().values()]
        draws = [nd.random.normal().asscalar(), np.random.rand(), random.random()]
        amp.reset()
        # Stock's RNN seeds its dropout once for each operator, from no generator that can be set.
        return [y] * (lowering == "native") + values[: None if lowering == "native" else 8] + draws

    for with_guard, without in zip(after_a_step(True), after_a_step(False), strict=True):
        np.testing.assert_array_equal(with_guard, without)
    assert probes


def test_it_does_not_run_a_custom_operator():
    calls = []

    class Count(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            calls.append(1)
            self.assign(out_data[0], req[0], in_data[0])

    @mx.operator.register("count_calls")
    class CountProperties(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Count()

    custom = nn.HybridLambda(lambda F, x: F.Custom(x, op_type="count_calls"))
    net = initialize(sequence(nn.Dense(4), custom, nn.Dense(4)), PRICES)
    nd.waitall(), calls.clear()
    amp.init("bfloat16")
    net.hybridize()
    floats(net(PRICES))
    assert len(calls) == 1 and kept(net) == [0]


def test_it_never_waits_for_the_result_of_a_sync_batch_norm(hybrid, probes, monkeypatch):
    """That would hang until the other device is launched. On running statistics it does not."""
    monkeypatch.setattr(guard.input_checks, "_synchronised", set())
    norm = gluon.contrib.nn.SyncBatchNorm(4, num_devices=2, use_global_stats=True)
    net, head = sequence(nn.Conv2D(4, 1), norm, nn.Conv2D(4, 1)), nn.Conv2D(4, 1)
    x = normal((4, 1, 4, 4), 1000)
    initialize(head, initialize(net, x)(x))
    amp.init("bfloat16")
    net.hybridize(hybrid), head.hybridize(hybrid)
    with autograd.train_mode():
        head(net(x)).wait_to_read()
    assert len(probes) == 1 and 0 in kept(net)


def test_a_checkpoint_stores_the_statuses_and_plain_parameters_do_not(tmp_path, probes):
    amp.init("bfloat16")
    nets = saved, resumed, other = [pricer() for _ in range(3)]
    for net in nets:
        net.hybridize()
    expected = trained_on(saved, PRICES)
    gluon_mp.save_checkpoint(tmp_path / "run", saved)
    saved.save_parameters(str(tmp_path / "weights"))
    gluon_mp.load_checkpoint(tmp_path / "run", resumed)
    np.testing.assert_array_equal(trained_on(resumed, PRICES), expected)
    assert kept(resumed) == [0] and len(probes) == 1
    other.load_parameters(str(tmp_path / "weights"))
    assert kept(other) == []
    np.testing.assert_array_equal(trained_on(other, PRICES), expected)


def test_explain_names_the_layer_and_the_reason():
    net = pricer()
    net.hybridize()
    amp.init("bfloat16")
    report = amp.explain(net, PRICES)
    (layer,) = (layer for layer in report.layers if layer.name.startswith(f"{net[0].name}_fwd"))
    assert layer.dtype == "float32" and "the guard" in layer.reason
    assert any(net[0].weight.name in line for line in report.verdict)


def served_once():
    """A guarded model with running statistics that suit the prices, and its float32 result."""
    net = pricer()
    net[1].running_mean.set_data(net[0](PRICES).mean(0))
    net[1].running_var.set_data(nd.full(64, 0.01))
    expected = floats(net(PRICES))
    amp.init("bfloat16")
    net.hybridize()
    net(PRICES)
    return net, expected


def test_a_converted_copy_keeps_the_same_layers():
    net, expected = served_once()
    converted = amp.convert_hybrid_block(net, "bfloat16", cast_optional_params=True)
    amp.reset()
    assert error(floats(converted(PRICES)), expected) < 0.02


def test_a_mixed_export_keeps_the_same_layers(tmp_path):
    net, expected = served_once()
    net.export(str(tmp_path / "net"), remove_amp_cast=False)
    amp.reset()
    symbol, args, aux = mx.model.load_checkpoint(str(tmp_path / "net"), 0)
    (served,) = symbol.bind(mx.cpu(), {**args, "data": PRICES}, aux_states=aux).forward()
    assert error(floats(served), expected) < 0.02


def in_two_units(shape):
    """Such as a height and a latitude, on axis 1."""
    return normal(shape) + nd.array([1000, -300]).reshape(1, 2, *[1] * (len(shape) - 2))


SERVED = {
    "LayerNorm": lambda: ([nn.Conv1D(4, 1), nn.LayerNorm(), nn.Dense(4)], in_two_units((1, 2, 64))),
    "differences": lambda: (
        [nn.Conv1D(2, 2, groups=2, weight_initializer=mx.init.Constant(nd.array([[[1, -1]]] * 2)))],
        in_two_units((1, 2, 64)),
    ),
    "angles": lambda: (
        [nn.Dense(16), nn.HybridLambda("sin"), nn.Dense(4)],
        normal((16, 1), 0, 500),
    ),
}


@pytest.mark.no_size_threshold
@pytest.mark.parametrize("name", SERVED)
def test_a_model_that_only_serves_is_guarded(name, hybrid):
    layers, x = SERVED[name]()
    net = sequence(*layers)
    net.initialize(mx.init.Xavier())
    expected = floats(net(x))
    amp.init("bfloat16")
    net.hybridize(hybrid)
    assert error(floats(net(x)), expected) < 0.02 and kept(net) == [0]


def test_an_attention_s_nearly_constant_result_is_not_taken_for_the_model_s_input():
    def forward(F, x, values, last):
        return last(F.batch_dot(F.softmax(F.batch_dot(x, x, transpose_b=True) / 1000), values(x)))

    net = Model(forward, with_bias(nn.Dense(16, flatten=False), 5), nn.Dense(4, flatten=False))
    net.initialize(mx.init.Xavier())
    x = normal((1, 32, 16))
    expected = trained_on(net, x)
    amp.init("bfloat16")
    net.hybridize()
    assert error(trained_on(net, x), expected) < 0.02 and not guarded_in(net, active_policy())
