"""Checks graphs compiled for a GPU against its kernels' limits, without running them."""

import json
import math
import os

import mxnet as mx
import numpy as np
import pytest
from gluoncv import model_zoo
from mxnet import gluon, nd
from mxnet.contrib import amp as stock_amp
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._compiler.backends import GPU, Target
from gluon_mp._compiler.backends.gpu.kernels import faults_at_size, measure
from gluon_mp._compiler.pipeline import lower, plan
from gluon_mp._compiler.symbol_io import symbols
from gluon_mp._ir.graph import Role, Source, Value, walk
from gluon_mp._ir.verifier import IllegalGraphError
from gluon_mp._native.cudnn.library import OPERATOR
from gluon_mp._ops import PRODUCTS
from gluon_mp._ops.dtype_rules import Setting
from gluon_mp._policy.levels import make_policy
from tests.families import FAMILIES, build
from tests.support import Model, sequence

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
#: The model families that are tested by default. GLUON_MP_ALL_FAMILIES=1 tests them all.
FEW = ["resnet18_v1", "mobilenetv3_small", "yolo3_mobilenet0.25_voc", "simple_pose_resnet18_v1b"]


def read(symbol, shape, training=True):
    arguments, _, statistics = symbol.infer_shape_partial(data=shape)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    sources = {"data": Source("float32", shape)}
    for i, (name, size) in enumerate(zip(names, arguments + statistics, strict=True)):
        role = Role.WEIGHT if i < len(arguments) else Role.FROZEN
        sources.setdefault(name, Source("float32", size, role, training and role is Role.WEIGHT))
    return symbols.read(symbol, sources)[0]


def for_gpu(graph, training=True):
    setting = Setting(make_policy("float16", channels_last=True), on_gpu=True, has_wide_sums=False)
    target = Target(setting, GPU, training)
    return lower(plan(graph, target), target)


def symbol_of(net, training=True):
    with mx.autograd.train_mode() if training else mx.autograd.predict_mode():
        outputs = net(mx.sym.var("data"))
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    flat = [y for item in outputs for y in (item if isinstance(item, list) else [item])]
    return mx.sym.Group(flat)


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", FAMILIES if os.getenv("GLUON_MP_ALL_FAMILIES") else FEW)


def test_a_family_keeps_to_the_limits(family):
    net = build(family)
    for training in (True, False):
        if family.startswith("faster_rcnn") and training:  # its heads take labels
            features = net.features(mx.sym.var("data"))
            with mx.autograd.train_mode():
                symbol = mx.sym.Group(net.rpn(features, mx.sym.var("data"))[2:4])
        else:
            symbol = symbol_of(net, training)
        for batch in (2, 128):
            shape = (batch, *FAMILIES[family][1][1:])
            # GluonCV builds its R-CNNs for one batch size.
            shape = FAMILIES[family][1] if family.startswith("faster_rcnn") else shape
            graph = for_gpu(read(symbol, shape, training), training)
            measures = measure(graph)
            assert list(faults_at_size(graph, measures, training)) == []
            assert all(dtype == value.dtype for value, (dtype, _) in measures.items())
            shapes = [measures[value][1] for value in graph.outputs]
            assert shapes == symbol.infer_shape(data=shape)[1]


def bytes_of(graph, nodes, counts_idle_casts):
    """The total size of the outputs of those `nodes` that depend on the input batch."""
    measures, moving, total = measure(graph), set(), 0
    for node in nodes:
        if node.name == "data" or any(value.node in moving for value in node.inputs):
            moving.add(node)
            for slot, value in enumerate(node.results):
                dtype, shape = measures[value]
                is_cast = node.op in ("amp_cast", "amp_multicast")
                if counts_idle_casts or not (is_cast and measures[node.inputs[slot]][0] == dtype):
                    total += math.prod(shape) * np.dtype(dtype).itemsize
    return total


def all_bytes(graph):
    return bytes_of(graph, graph.nodes, counts_idle_casts=True)


def hidden_bytes(graph):
    """The total size of the activations before the last layers, whose outputs are float32.

    A cast to the dtype that a value already has counts as zero bytes.
    """
    products = [node for node in graph.nodes if node.op in PRODUCTS]
    read_by_products = walk(value for node in products for value in node.inputs)
    hidden = walk(Value(node) for node in read_by_products if node.op in PRODUCTS)
    return bytes_of(graph, hidden, counts_idle_casts=False)


@pytest.mark.parametrize(
    "name, size", [("resnet50_v1", 224), ("yolo3_darknet53_voc", 416), ("fcn_resnet50_voc", 480)]
)
def test_activations_take_no_more_than_under_stock_amp(name, size):
    options = {} if name.startswith("resnet") else {"pretrained_base": False}
    symbol, shape = symbol_of(model_zoo.get_model(name, **options)), (128, 3, size, size)
    stock = read(stock_amp.convert_symbol(symbol), shape)
    ours = for_gpu(read(symbol, shape))
    assert 0 < hidden_bytes(ours) <= hidden_bytes(stock)
    assert all_bytes(ours) <= all_bytes(stock)


def conv(channels=8, **options):
    return nn.Conv2D(channels, 3, padding=1, **options)


def explained(*layers, shape=(128, 8, 56, 56), **options):
    """Returns the GPU plan of `layers` plus a Dense head, which keeps their output in float16."""
    report = amp.explain(sequence(*layers, nn.Dense(2)), nd.empty(shape), device="gpu", **options)
    return report, json.loads(report.symbol.tojson(remove_amp_cast=False))["nodes"]


def layouts(nodes, op="Convolution"):
    return [node["attrs"].get("layout") for node in nodes if node["op"] == op]


@pytest.mark.parametrize("frozen, training", [(True, True), (False, False)])
def test_a_batch_norm_with_fixed_statistics_is_folded(frozen, training):
    norms = [nn.BatchNorm(use_global_stats=frozen) for _ in range(2)]
    report, nodes = explained(conv(), norms[0], conv(), norms[1], training=training)
    assert layouts(nodes) == ["NHWC"] * 2 and "BatchNorm" not in [node["op"] for node in nodes]
    assert f"Convolution +{norms[0].name}" in str(report) and "rsqrt" not in str(report)


@pytest.mark.parametrize("axis", [1, 2])
def test_only_a_batch_norm_over_the_channels_is_folded(axis):
    layers = nn.Conv1D(8, 1), nn.BatchNorm(axis=axis), nn.Conv1D(8, 1)
    report, nodes = explained(*layers, shape=(2, 4, 8), training=False)
    assert ("BatchNorm" in [node["op"] for node in nodes]) == (axis == 2)
    assert report.symbol.infer_shape(data0=(2, 4, 8))[1] == [(2, 2)]


def test_in_training_the_plan_has_cudnns_batch_norm_and_the_symbol_has_stocks():
    report, nodes = explained(conv(), nn.BatchNorm(), conv(), nn.BatchNorm())
    rows = [x.layout for x in report.layers if x.op in ("Convolution", OPERATOR)]
    assert rows == ["channels-last"] * 4 and "if cuDNN passes its check" in str(report)
    assert [node["attrs"]["axis"] for node in nodes if node["op"] == "BatchNorm"] == ["1", "1"]


def test_a_batch_norm_that_cudnn_does_not_take_ends_a_region_and_explain_says_why():
    report, nodes = explained(conv(6), nn.BatchNorm(), conv(6), nn.BatchNorm())
    assert layouts(nodes) == ["NCHW"] * 2 and "transpose" not in [node["op"] for node in nodes]
    assert "transposes to and from BatchNorm would cost more" in str(report)


def test_only_the_regions_that_pay_are_channels_last():
    run = conv(activation="relu"), nn.MaxPool2D(), conv(6, activation="relu")
    report, nodes = explained(conv(6), nn.BatchNorm(), *run, nn.BatchNorm(), conv(6, groups=6))
    assert layouts(nodes) == ["NCHW", "NHWC", "NHWC", "NCHW"]
    assert layouts(nodes, "Pooling") == ["NHWC"] and "depthwise" in str(report)


@pytest.mark.parametrize(
    "attrs, layout",
    [({}, "NHWC"), ({"target_shape": (112, 112)}, None), ({"num_group": 2}, None)],
)
def test_a_transposed_convolution_is_turned_only_where_it_is_right(attrs, layout):
    class Up(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.weight = self.params.get("weight", allow_deferred_init=True)

        def hybrid_forward(self, F, x, weight):
            return F.Deconvolution(x, weight, kernel=(4, 4), stride=(2, 2), num_filter=8, **attrs)

    assert layouts(explained(conv(), conv(), Up())[1], "Deconvolution") == [layout]


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.LeakyReLU(x),
        lambda F, x: F.broadcast_mul(x, F.Pooling(x, global_pool=True)),
        lambda F, x: F.UpSampling(x, scale=2, sample_type="nearest"),
        lambda F, x: F.pad(x, mode="edge", pad_width=(0, 0, 0, 0, 1, 1, 1, 1)),
        lambda F, x: F.slice_like(x, x * 0),
    ],
)
def test_what_stock_keeps_in_float16_stays_so(function):
    _, nodes = explained(conv(), Model(function), conv())
    casts = [node["attrs"]["dtype"] for node in nodes if node["op"] == "amp_cast"]
    assert casts.count("float32") == 1


@pytest.mark.parametrize("lengths", ["int32", "float32"])
@pytest.mark.parametrize("mode", ["gru", "lstm"])
def test_an_rnn_runs_in_float16_and_its_lengths_do_not(mode, lengths):
    def recur(F, x, weights, state, n, embed, head):
        more = {"state_cell": state} if mode == "lstm" else {}
        more |= {"sequence_length": n, "use_sequence_length": True, "name": "rnn"}
        return head(F.RNN(embed(x), weights, state, state_size=8, num_layers=1, mode=mode, **more))

    net = Model(recur, nn.Dense(8, flatten=False), nn.Dense(2))
    shapes = (5, 2, 8), (144 * (4 if mode == "lstm" else 3),), (1, 2, 8)
    symbol = amp.explain(
        net, *map(nd.empty, shapes), nd.ones(2, dtype=lengths), device="gpu"
    ).symbol
    (rnn,) = (y for y in symbol.get_internals() if y.name.endswith("rnn"))
    *arrays, last = rnn.get_children().infer_type()[1]
    assert set(arrays) == {np.float16} and np.dtype(last) == lengths


def test_the_verifier_enforces_the_table(monkeypatch):
    monkeypatch.setattr(
        "gluon_mp._compiler.backends.gpu.kernels.supports_channels_last",
        lambda *args, **kwargs: True,
    )
    with pytest.raises(IllegalGraphError, match=r"cudnn_batch_norm-inl\.h:278"):
        explained(conv(6), nn.BatchNorm(), conv())


def test_a_limit_that_the_model_itself_breaks_is_reported():
    layers = nn.Dense(8, flatten=False), nn.BatchNorm(axis=2)
    assert "65,535" in str(explained(*layers, shape=(128, 1000, 8), training=False)[0])
    assert "65,535" not in str(explained(*layers, shape=(2, 1000, 8), training=False)[0])


def test_a_plan_has_no_times_and_follows_the_settings():
    amp.init("bfloat16")
    kept = conv()
    amp.keep_fp32(kept)
    report, _ = explained(conv(), kept, conv())
    assert report.step_seconds == {} and "forward time" not in str(report)
    dtypes = [layer.dtype for layer in report.layers if layer.op == "Convolution"]
    assert dtypes == ["float16", "float32", "float16"] and "layout pass is off" in str(report)


def test_what_cannot_be_planned_is_named():
    class Eager(gluon.Block):
        def forward(self, x):
            return x * x.shape[0]

    with pytest.raises(TypeError, match="runs on symbols"):
        amp.explain(Eager(), nd.ones(2), device="gpu")
    with pytest.raises(ValueError, match="'tpu'"):
        amp.explain(nn.Dense(2), nd.ones(2), device="tpu")
