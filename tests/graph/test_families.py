"""GluonCV's models under the passes. `tests/families.py` sweeps many more."""

import json

import mxnet as mx
import numpy as np
import pytest

from gluon_mp import amp
from gluon_mp._graph import symbols
from gluon_mp._graph.compiler import Lowering, Target, lower, plan
from gluon_mp._graph.graph import CAST, VARIABLE, Role, Source
from gluon_mp._graph.verifier import run_passes
from gluon_mp._native import loader, machine
from gluon_mp._policy.levels import make_policy
from gluon_mp._policy.rules import Setting
from gluon_mp._policy.table import KINDS
from tests.families import FAMILIES, MODES, RESOLUTION, Subject, build, compare
from tests.support import exact, planned

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(bool(loader.absence()), reason="too slow without the native core"),
]


@pytest.mark.parametrize(
    "name",
    [
        "se_resnet18_v1",
        "mobilenetv3_small",
        "shufflenet_v2",
        "yolo3_mobilenet0.25_voc",
        "psp_resnet50_ade",
    ],
)
def test_gradients_follow_fp32(name):
    subject = Subject(name)
    control = subject.control("bfloat16")
    for dtype, mode in zip(("float16", "bfloat16", "bfloat16"), MODES.values(), strict=True):
        figures = subject.under_amp(dtype, *mode)
        assert figures.is_close and figures.faults(control) == {}, (dtype, mode)


def test_one_wrong_gradient_is_noticed_however_small():
    right = {"large": np.full(100, 1e3), "small": np.full(3, 1e-3)}
    control = compare(right, right)
    for factor in (0, -1, 2, np.nan):
        wrong = {**right, "small": right["small"] * factor}
        assert list(compare(wrong, right).faults(control)) == ["small"]


@pytest.mark.parametrize(
    "name",
    [
        "resnet18_v1",
        "se_resnet18_v1",
        "fcn_resnet50_voc",
        "psp_resnet50_ade",
        "deeplab_resnet50_ade",
    ],
)
def test_there_is_one_transpose_an_input_and_at_most_one_an_output(name):
    net = build(name, mx.init.Zero())
    amp.init("bfloat16", layout_optimization=True)
    net.hybridize()
    with mx.autograd.record():
        outputs = net(exact(FAMILIES[name][1]))
    ops = [node.op for node in planned(net)]
    assert ops.count("transpose") == 1 + (len(outputs) if isinstance(outputs, tuple | list) else 0)
    assert all(node.is_native or node.op == VARIABLE for node in planned(net))


def sources_of(symbol, shape):
    arguments, _, statistics = symbol.infer_shape(data=shape)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    return {
        name: Source(
            "float32",
            shape,
            Role.INPUT if name == "data" else Role.WEIGHT,
            name != "data" and i < len(arguments),
        )
        for i, (name, shape) in enumerate(zip(names, arguments + statistics, strict=True))
    }


def gpu_graph(symbol, shape):
    setting = Setting(make_policy("float16", channels_last=True), on_gpu=True, has_wide_sums=False)
    graph, _ = symbols.read(symbol, sources_of(symbol, shape))
    return lower(plan(graph, Target(setting, Lowering.GPU, True, True)), Lowering.GPU)


def symbol_of(net):
    outputs = net(mx.sym.var("data"))
    return mx.sym.Group(list(outputs)) if isinstance(outputs, tuple | list) else outputs


@pytest.mark.parametrize("name", [name for name in FAMILIES if "faster" not in name])
def test_the_gpu_graph_is_within_the_limits_of_mxnet_and_cudnn(name):
    shape = FAMILIES[name][1]
    original = symbol_of(build(name))
    symbol = symbols.write(gpu_graph(original, shape))
    known = {key: source.shape for key, source in sources_of(original, shape).items()}
    assert symbol.infer_shape(**known)[1] == original.infer_shape(data=shape)[1]
    assert set(symbol.infer_type(data="float32")[1]) == {np.float32}
    internals = symbol.get_internals()
    dtypes = dict(
        zip(internals.list_outputs(), internals.infer_type(data="float32")[1], strict=True)
    )
    nodes = json.loads(symbol.tojson(remove_amp_cast=False))["nodes"]
    for node in (node for node in nodes if node["op"] != "null"):
        op, attrs = node["op"], node.get("attrs", {})
        assert op in KINDS
        layout = attrs.get("layout", "")
        if op in ("Convolution", "Deconvolution"):
            # cudnn_convolution-inl.h and cudnn_deconvolution-inl.h refuse NWC and NDHWC.
            assert dtypes[f"{node['name']}_output"] == np.float16 and layout not in ("NWC", "NDHWC")
            takes_nhwc = attrs["kernel"].count(",") == 1 and attrs.get("cudnn_off") not in (
                "1",
                "True",
            )
            takes_nhwc &= op == "Convolution" or attrs.get("num_group", "1") == "1"
            assert (layout == "NHWC") == takes_nhwc
        elif op == "BatchNorm":
            # cudnn_batch_norm-inl.h takes any axis, with float32 parameters.
            assert all(dtypes[nodes[i]["name"]] == np.float32 for i, *_ in node["inputs"][1:])
        elif op != "Pooling":
            assert not layout


@pytest.mark.parametrize(
    "name", ["resnet18_v1", "mobilenetv3_small", "simple_pose_resnet18_v1b", "fastscnn_citys"]
)
def test_the_gpu_graph_gives_the_gradients_of_fp32(name):
    """The native core stands in for cuDNN: it runs the graph's own dtypes, layouts and casts."""
    subject = Subject(name)
    for shift in subject.net.collect_params(".*beta").values():
        shift.data()[:] = 0.125  # or the deepest activations fade to less than float16 holds
    subject.expected = subject.gradient()
    control = subject.control("bfloat16")
    graph, params = gpu_graph(symbol_of(subject.net), subject.x.shape), subject.net.collect_params()
    assert any(node.attrs.get("layout") == "NHWC" for node in graph.nodes)
    graph = graph.rewrite(
        lambda node, inputs: (
            node.but(op=CAST, inputs=inputs).results if node.op == "amp_cast" else None
        )
    )
    graph = run_passes(graph, Lowering.NATIVE.kernels(training=True))
    stand_in = symbols.write(lower(graph, Lowering.NATIVE))
    run = mx.nd.CachedOp(stand_in)
    subject.forward = lambda x: run(
        *(params[n].data() if n != "data" else x for n in stand_in.list_inputs())
    )
    figures = compare(subject.scaled_gradient(), subject.expected, RESOLUTION["float16"])
    assert figures.is_close and figures.faults(control) == {}


@pytest.mark.skipif(not machine.gpu_count(), reason="no GPU")
class TestOnAGpu:
    def moved(self, name):
        subject = Subject(name)
        subject.net.collect_params().reset_ctx(mx.gpu())
        subject.x = subject.x.as_in_context(mx.gpu())
        return subject

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("name", ["resnet18_v1", "mobilenetv3_small", "psp_resnet50_ade"])
    def test_gradients_follow_fp32(self, name, mode):
        assert self.moved(name).under_amp("float16", *MODES[mode]).is_close

    @pytest.mark.parametrize("mode", MODES)
    def test_bfloat16_is_refused(self, mode):
        with pytest.raises(ValueError, match="bfloat16"):
            self.moved("resnet18_v1").under_amp("bfloat16", *MODES[mode])
