import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from gluon_mp._inspect import explanation
from gluon_mp._native import loader, machine
from tests.support import Model, exact, floats, initialize, sequence

X = (2, 3, 8, 8)
native = pytest.mark.skipif(bool(loader.absence()), reason="no native core")


def model(activation=None, hybrid=True):
    layers = [nn.Conv2D(8, 3), nn.BatchNorm(), activation or nn.Activation("relu"), nn.Dense(4)]
    net = initialize(sequence(*layers), exact(X))
    net.hybridize(hybrid, static_alloc=True)
    return net


def verdict(net):
    return " ".join(amp.explain(net, exact(X)).verdict)


def test_it_tells_of_a_model_that_is_not_hybridized(hybrid):
    assert ("not hybridized" in verdict(model(hybrid=hybrid))) != hybrid


@native
def test_it_names_a_layer_on_the_fallback(hybrid):
    slow = nn.Activation("softsign")
    assert f"between two casts: {slow.name}" in verdict(model(slow, hybrid))
    assert "fallback" not in verdict(model(hybrid=hybrid))


@pytest.mark.filterwarnings("ignore:Cannot decide type")
def test_an_imported_model_gets_the_report_of_the_one_that_was_saved(tmp_path):
    net, x = model(), exact(X)
    net(x)
    net.export(str(tmp_path / "net"))
    files = str(tmp_path / "net-symbol.json"), "data", str(tmp_path / "net-0000.params")
    imported, saved = (amp.explain(each, x) for each in (mx.gluon.SymbolBlock.imports(*files), net))
    assert [(y.op, y.dtype) for y in imported.layers] == [(y.op, y.dtype) for y in saved.layers]
    for kind in "weights", "gradients", "states":
        assert imported.memory.sizes[kind] == saved.memory.sizes[kind]


def test_it_reports_on_a_model_that_stocks_kernels_fail_on(monkeypatch):
    def failing(net, policy):
        raise mx.MXNetError("a stack\nCheck failed: !is_view")

    monkeypatch.setattr(explanation, "in_float32", failing)
    x = exact((4, 8))
    amp.init("bfloat16")
    report = amp.explain(initialize(nn.Dense(4), x), x)
    assert report.verdict[0].endswith("fail on this model (Check failed: !is_view).")
    assert np.isnan(report.step_seconds["float32"]) and report.step_seconds["mixed"] > 0


def test_it_tells_of_too_few_threads(monkeypatch):
    monkeypatch.setattr(explanation, "share_of_cores", lambda: 8)
    for threads in ("2", "8"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        assert ("OMP_NUM_THREADS=8" in verdict(model())) == (threads == "2")


@native
@pytest.mark.parametrize("has_it", [False, True])
def test_it_tells_of_a_cpu_without_bfloat16(has_it, monkeypatch):
    monkeypatch.setattr(machine, "has_native_bfloat16", lambda: has_it)
    assert ("no native bf16" in verdict(model())) != has_it


def test_it_tells_of_a_layout_pass_that_is_off():
    amp.init("bfloat16")
    assert "layout_optimization=True" in verdict(model())


def test_the_table_has_each_layer_and_what_caused_each_move(dtype, lowering):
    amp.init(dtype, layout_optimization=True)
    net = model()
    report = amp.explain(net, exact(X))
    conv = next(layer for layer in report.layers if layer.name == f"{net[0].prefix}fwd")
    assert (conv.dtype, conv.lowering.split()[0]) == (dtype, lowering) and conv.seconds > 0
    assert (conv.layout == "channels-last") == (lowering == "native")
    assert f"for {conv.name}" in str(report)
    assert list(report.step_seconds) == ["float32", "mixed", "pure 16-bit"]


@native
@pytest.mark.no_size_threshold
@pytest.mark.parametrize("training", [True, False])
def test_each_native_layer_of_a_training_step_has_a_backward_time(hybrid, training):
    net = model(nn.Activation("softsign"), hybrid)
    report = amp.explain(net, exact(X), training=training)
    timed = {layer.op.split()[0] for layer in report.layers if layer.backward_seconds}
    assert ("backward time" in str(report)) == training
    assert timed >= {"convolution", "dense"} if training else not timed
    assert "Activation" not in timed


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_leaves_the_model_as_it_was(level, hybrid):
    amp.init("bfloat16", opt_level=level)
    net, x = amp.prepare(model(hybrid=hybrid)), exact(X)
    trainer = gluon_mp.Trainer(net.collect_params(), "sgd")
    with autograd.record():
        net(x).backward()

    def state():
        params = net.collect_params().values()
        arrays = [p.data() for p in params] + [p.grad() for p in params if p.grad_req != "null"]
        return [(array.dtype, floats(array).tobytes()) for array in [*arrays, net(x)]]

    before = state()
    amp.explain(net, x)
    assert state() == before
    assert trainer.step(1)


def chain(first, second, third):
    layers = [nn.Dense(1, in_units=1, use_bias=False) for _ in range(3)]
    for layer, weight in zip(layers, (first, second, third), strict=True):
        layer.initialize(mx.init.Constant(weight))
    return sequence(*layers)


@pytest.mark.parametrize(
    "weights, x, culprit, kind",
    [
        ((1000, 1000, 1), 1, 1, "output"),
        ((0.001, 1000, 1000), 0.001, 1, "gradient"),
        ((1, 1, 1), np.nan, 0, "input"),
    ],
)
@pytest.mark.no_size_threshold
def test_diagnosis_finds_a_planted_overflow(weights, x, culprit, kind, hybrid, lowering):
    amp.init("float16", loss_scale=1)
    net = chain(*weights)
    net.hybridize(hybrid)
    with pytest.raises(FloatingPointError, match=f"the {kind} of .*{net[culprit].name}"):  # noqa: SIM117
        with amp.diagnose(), autograd.record():
            net(nd.full((1, 1), x)).backward()


def test_diagnosis_changes_no_result_and_works_with_amp_off(hybrid):
    net, x = model(hybrid=hybrid), exact(X)
    with autograd.record():
        net(x).backward()
    expected = floats(net[0].weight.grad())
    with amp.diagnose() as diagnosis, autograd.record():
        net(x).backward()
    assert diagnosis.layer is None
    np.testing.assert_allclose(floats(net[0].weight.grad()), expected, rtol=1e-4, atol=1e-5)


def test_the_plot_gives_the_share_that_underflows(hybrid, tmp_path):
    amp.init("bfloat16", loss_scale=4)
    net = Model(lambda F, x: x * 1)
    net.hybridize(hybrid)
    trainer = gluon_mp.Trainer(chain(1, 1, 1).collect_params(), "sgd")
    x = nd.ones(5)
    x.attach_grad()
    with amp.diagnose() as diagnosis:
        with autograd.record():
            y = net(x)
        with amp.scale_loss(y, trainer) as scaled:
            scaled.backward(nd.array([1, 2.0**-26, 2.0**-30, 2.0**-40, 0]))
    assert diagnosis.loss_scale == 4
    assert [diagnosis.underflow_share(s) for s in (1, None, 2**16)] == [0.75, 0.5, 0]
    diagnosis.plot(tmp_path / "gradients.png")
    assert (tmp_path / "gradients.png").read_bytes().startswith(b"\x89PNG")


def diagnosed(net, x):
    with amp.diagnose(raise_on_nonfinite=False) as diagnosis, autograd.record():
        net(x).backward()
    return diagnosis


@pytest.mark.parametrize("name, kind", [("weight", "parameter"), ("running_var", "statistic")])
def test_diagnosis_names_a_ruined_parameter(name, kind, dtype, hybrid):
    amp.init(dtype)
    net = model(hybrid=hybrid)
    param = next(iter(net.collect_params(f".*{name}").values()))
    param.data()[0] = np.nan
    diagnosis = diagnosed(net, exact(X))
    assert (diagnosis.layer, diagnosis.kind) == (param.name, kind) and param.name in str(diagnosis)


@pytest.mark.parametrize("x, slope, kind", [(np.nan, 1, "loss"), (1, np.inf, "gradient")])
def test_diagnosis_around_backward_alone_says_what_was_not_finite(x, slope, kind, hybrid):
    amp.init("bfloat16")
    net = chain(1, 1, 1)
    net.hybridize(hybrid)
    with autograd.record():
        loss = net(nd.full((1, 1), x))
    with pytest.raises(FloatingPointError, match=f"the {kind} of"), amp.diagnose():
        loss.backward(nd.full((1, 1), slope))


@pytest.mark.parametrize("op, kind", [("log", "output"), ("sqrt", "gradient")])
def test_diagnosis_says_when_float32_fails_there_too(op, kind, dtype, hybrid):
    amp.init(dtype)
    net = Model(lambda F, x, layers: getattr(F, op)(layers(x)), chain(1, 1, 0))
    net.hybridize(hybrid)
    diagnosis = diagnosed(net, nd.ones((1, 1)))
    assert op in diagnosis.layer and diagnosis.kind == kind
    assert "float32 fails there too" in str(diagnosis) and "bfloat16" not in str(diagnosis)
