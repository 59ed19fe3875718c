"""`check` and `export` on the files that stock MXNet saves."""

import json
import re
import shutil
import textwrap
from pathlib import Path

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from mxnet import nd
from mxnet import sym as F
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._cli import check
from gluon_mp._cli.saved import files

FACE = "face-symbol.json --input data:2,3,8,8"
IN_NEW_PROCESS = check._in_new_process


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    def in_this_process(args, init):
        try:
            return check._measure(args, init, 0)
        finally:
            amp.reset()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check, "_SECONDS", 0)
    monkeypatch.setattr(check, "_in_new_process", in_this_process)


def save_module(prefix, symbol, labels, epoch=0, **shapes):
    """Saves a checkpoint as Module does, and returns a function that runs that Module."""
    data = [name for name in shapes if name not in labels]
    module = mx.mod.Module(symbol, data, labels)
    module.bind(*([(name, shapes[name]) for name in names] for names in (data, labels)), False)
    module.init_params(mx.init.Xavier())
    args, aux = module.get_params()
    for name, x in (args | aux).items():
        if x.ndim == 1:
            x[:] = nd.random.uniform(0.5, 1.5, x.shape) - name.endswith(("bias", "mean"))
    module.set_params(args, aux)
    module.save_checkpoint(prefix, epoch)

    def predict(*inputs):
        module.forward(mx.io.DataBatch([nd.array(x) for x in inputs]))
        return module.get_outputs()[0].asnumpy()

    return predict


def embedding():
    x = F.Convolution((F.var("data") - 0.5) * 2, kernel=(3, 3), num_filter=6, name="conv0")
    x = F.LeakyReLU(F.BatchNorm(x, fix_gamma=False, name="bn0"), act_type="prelu", name="relu0")
    return F.BatchNorm(F.FullyConnected(F.Dropout(x), num_hidden=16, name="pre_fc1"), name="fc1")


@pytest.fixture
def face():
    symbol = F.SoftmaxOutput(
        F.FullyConnected(embedding(), num_hidden=5, name="fc7"), name="softmax"
    )
    return save_module("face", symbol, ["softmax_label"], 7, data=(2, 3, 8, 8), softmax_label=(2,))


def gluon_model(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def onnx_outputs(**inputs):
    return onnxruntime.InferenceSession("model.onnx").run(None, inputs)


def served(report, **inputs):
    """Runs the lines that `check` printed."""
    namespace = {name: nd.array(x) for name, x in inputs.items()}
    exec(textwrap.dedent("".join(re.findall(r"^    .*\n", report, re.MULTILINE))), namespace)
    outputs = namespace["outputs"]
    return (outputs[0] if isinstance(outputs, list) else outputs).asnumpy()


def test_a_modules_checkpoint_converts_without_its_labels(face, command):
    command(f"export {FACE} -o model.onnx")
    x = np.random.rand(4, 3, 8, 8).astype(np.float32)
    np.testing.assert_allclose(onnx_outputs(data=x)[0], [*face(x[:2]), *face(x[2:])], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*label_shapes")
def test_check_reports_the_error_of_the_lines_that_it_prints(face, command, capsys, monkeypatch):
    monkeypatch.setattr(check, "_in_new_process", IN_NEW_PROCESS)
    np.save("faces.npy", x := np.random.rand(2, 3, 8, 8))
    command("check face-symbol.json --input data:faces.npy")
    report, expected = capsys.readouterr().out, face(x)
    error = np.linalg.norm(served(report, data=x) - expected) / np.linalg.norm(expected)
    assert 0 < error == pytest.approx(float(re.search(r"softmax_output: (.*)", report)[1]), 0.1)
    assert re.search(r"^in bfloat16: .*Convolution", report, re.MULTILINE) and "OK" in report
    assert re.search(r"^float32 +[\d.]+ +1.00x +\d+\nbfloat16 ", report, re.MULTILINE)


def test_the_status_follows_the_tolerance_and_the_remedy_works(face, command):
    with pytest.raises(SystemExit, match=r"misses the tolerance of 1e-05.*--fp32-ops"):
        command(f"check {FACE} --tolerance 1e-5")
    command(f"check {FACE} --tolerance 1e-5 --fp32-ops Convolution,FullyConnected")


def test_a_gluon_export_is_served_as_a_block(command, capsys):
    net = gluon_model(nn.Dense(32, "relu"), nn.Dense(4))
    expected = net(nd.array(x := np.random.randn(3, 20))).asnumpy()
    net.export("net")
    command("check net --input 3x20")
    actual = served(capsys.readouterr().out, data=x)
    assert 0 < np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()


def test_a_layer_that_would_be_a_fixed_filter_if_frozen_is_checked_as_it_is_served(command, capsys):
    net = gluon_model(nn.Conv2D(4, 3))
    np.save("x.npy", x := np.random.randn(2, 3, 8, 8))
    expected = net(nd.array(x)).asnumpy()
    net.export("net")
    command("check net --input x.npy")
    report = capsys.readouterr().out
    error = np.linalg.norm(served(report, data=x) - expected) / np.linalg.norm(expected)
    assert 1e-4 < error == pytest.approx(float(re.search(r"_output: (.*)", report)[1]), 0.1)


@pytest.mark.parametrize(
    "head",
    [
        lambda x, y: F.SoftmaxOutput(x, y, multi_output=True),
        lambda x, y: F.SoftmaxOutput(x, y, preserve_shape=True),
        lambda x, y: F.SoftmaxOutput(x, y),
        F.LinearRegressionOutput,
        F.LogisticRegressionOutput,
        lambda x, y: F.Group([F.BlockGrad(x), F.MakeLoss(F.square(x - y))]),
    ],
)
def test_a_loss_head_gives_what_it_gives_in_a_module(head, command):
    symbol = head(F.FullyConnected(F.var("data"), num_hidden=4, flatten=False), F.var("label"))
    label = symbol.infer_shape(data=(2, 3, 5))[0][-1]
    predict = save_module("net", symbol, ["label"], data=(2, 3, 5), label=label)
    command("export net-symbol.json --input data:2,3,5 -o model.onnx")
    (actual,) = onnx_outputs(data=(x := np.random.randn(2, 3, 5).astype(np.float32)))
    np.testing.assert_allclose(actual, predict(x), atol=1e-5)


def test_a_margin_loss_needs_a_layer_to_be_chosen(command):
    scores = F.FullyConnected(embedding(), num_hidden=5, name="fc7") - F.one_hot(F.var("label"), 5)
    symbol = F.SoftmaxOutput(scores, name="softmax")
    labels = {"label": (2,), "softmax_label": (2,)}
    save_module("face", symbol, list(labels), data=(2, 3, 8, 8), **labels)
    with pytest.raises(SystemExit, match=r"needs label.*--layer, such as .*fc1"):
        command(f"export {FACE} -o model.onnx")
    command(f"export {FACE} --layer fc1 -o model.onnx")
    assert onnx_outputs(data=np.ones((1, 3, 8, 8), np.float32))[0].shape == (1, 16)


def test_ids_and_lengths_are_valid_and_the_batch_may_be_the_second_axis(command):
    words = F.Embedding(F.var("words"), input_dim=11, output_dim=4)
    words = F.SequenceMask(words, F.var("lengths"), True)
    options = {"mode": "gru", "state_size": 3, "num_layers": 1}
    symbol = F.RNN(words, F.var("rnn_weight"), F.var("state"), **options)
    symbol.save("net-symbol.json")
    shapes = dict(zip(symbol.list_inputs(), symbol.infer_shape(words=(50, 1))[0], strict=True))
    weights = {k: nd.random.normal(shape=v) for k, v in shapes.items() if k.endswith("weight")}
    nd.save("net-0000.params", weights)
    flags = "--input words:50,1 --input lengths:1 --input state:1,1,3"
    command(f"export net-symbol.json {flags} -o model.onnx")
    shapes = [x.shape for x in onnxruntime.InferenceSession("model.onnx").get_inputs()]
    assert shapes == [[50, "batch"], ["batch"], [1, "batch", 3]]
    args = check._parser().parse_args(f"net {flags}".split())
    draw = check.saved.load(args.model, args).draw
    assert set(draw("words", (50, 20)).flat) == set(range(11))
    assert set(draw("lengths", (1000,))) == set(range(1, 51))


def test_a_model_that_ranks_is_also_judged_before_it_ranks(command):
    net = gluon_model(
        nn.Dense(64, "tanh"),
        nn.Dense(64, "relu"),
        nn.Dense(500),
        nn.HybridLambda(lambda F, x: F.argsort(x)),
    )
    net(nd.ones((1, 64)))
    net.export("net")
    with pytest.raises(SystemExit, match=r"Before that step the largest error is 0\.00[1-9]"):
        command("check net-symbol.json --input data:4,64")


def test_a_symbol_from_python_2_or_a_windows_editor_converts_alike(face, command):
    command(f"export {FACE} -o clean.onnx")
    text = Path("face-symbol.json").read_text().replace("(3, 3)", "(3L, 3L)")
    Path("face-symbol.json").write_text(text, "utf-8-sig", newline="\r\n")
    command(f"export {FACE} -o model.onnx")
    assert "3L" in text and Path("model.onnx").read_bytes() == Path("clean.onnx").read_bytes()


def test_names_need_not_be_ascii(command, capsys):
    net = gluon_model(nn.Dense(32, "relu", prefix="隐藏_"), nn.Dense(4, prefix="tête_"))
    expected = net(nd.array(x := np.random.randn(3, 20).astype(np.float32))).asnumpy()
    net.export("modèle")
    command("export modèle --input data:3,20 -o model.onnx")
    np.testing.assert_allclose(onnx_outputs(data=x)[0], expected, atol=1e-5)
    command("check modèle --input data:3,20")
    assert re.search(r"tête_fwd_output: 0\.00[1-9]", capsys.readouterr().out)


def test_a_model_in_numpy_mode_is_checked_and_its_operators_are_named(command, capsys):
    class Centre(nn.HybridBlock):
        def hybrid_forward(self, F, x):
            return x - F.np.std(x)

    with mx.util.np_shape(True), mx.util.np_array(True):
        net = gluon_model(nn.Dense(32), Centre(), nn.Dense(4))
        expected = net(mx.np.array(x := np.random.randn(3, 20), "float32")).asnumpy()
        net.export("net")
    with pytest.raises(SystemExit, match=r"ONNX: _npi_std$"):
        command("export net --input 3,20 -o model.onnx")
    command("check net --input 3,20")
    assert not mx.util.is_np_shape()
    actual = served(capsys.readouterr().out, data=x)
    assert 0 < np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()


def test_the_last_epoch_is_used_and_named(face, command, capsys):
    Path("face-0006.params").write_text("an earlier epoch")
    command(f"export {FACE} -o model.onnx")
    assert "face-0007.params, the last of 2" in capsys.readouterr().out


def test_a_float16_model_converts_to_float32(command, capsys):
    net = gluon_model(
        nn.HybridLambda(lambda F, x: x.astype("float16")), nn.Dense(4, dtype="float16")
    )
    net.infer_shape(nd.ones((1, 6)))
    net[1].weight._finish_deferred_init(), net[1].bias._finish_deferred_init()
    net(F.var("data")).save("net-symbol.json")
    nd.save("net-0000.params", {name: p.data() for name, p in net.collect_params().items()})
    command("export net-0000.params --input data:1,6 -o model.onnx")
    (actual,) = onnx_outputs(data=np.eye(6, dtype=np.float32))
    np.testing.assert_array_equal(actual.T, net[1].weight.data().asnumpy())
    command("check net --input data:1,6")
    served_weight = served(capsys.readouterr().out, data=np.eye(6))
    np.testing.assert_allclose(served_weight, actual, rtol=0.01)


@pytest.mark.parametrize("name", ["zoo", "zoo/face", "zoo/face-0007.params", "net.params", "net"])
def test_a_model_is_found_by_its_folder_its_prefix_or_its_parameters(face, command, name):
    command(f"export {FACE} -o clean.onnx")
    Path("zoo").mkdir()
    for file, plain in ("face-symbol.json", "net.json"), ("face-0007.params", "net.params"):
        shutil.copy(file, plain)
        shutil.move(file, "zoo")
    command(f"export {name} --input 2,3,8,8 -o model.onnx")
    assert Path("model.onnx").read_bytes() == Path("clean.onnx").read_bytes()


def test_the_part_before_a_custom_operator_converts(face, command):
    command(f"export {FACE} --layer fc1 -o clean.onnx")
    edit(lambda x: x["nodes"][-3].update(op="Custom", attrs={"op_type": "margin"}))()
    with pytest.raises(SystemExit, match=r"lacks: margin \(a CustomOp\). --layer .* fc1$"):
        command(f"export {FACE} -o model.onnx")
    command(f"export {FACE} --layer fc1 -o model.onnx")
    assert Path("model.onnx").read_bytes() == Path("clean.onnx").read_bytes()


def test_sparse_parameters_convert_as_dense_ones(face, command):
    command(f"export {FACE} -o clean.onnx")
    resave(lambda x: x | {"arg:fc7_weight": x["arg:fc7_weight"].tostype("row_sparse")})()
    command(f"export {FACE} -o model.onnx")
    assert Path("model.onnx").read_bytes() == Path("clean.onnx").read_bytes()


def test_check_says_if_a_model_gains_nothing(face, command, capsys):
    command(f"check {FACE} --fp32-ops Convolution,FullyConnected")
    assert capsys.readouterr().out.endswith("on this input, so it gains nothing.\n")


def edit(change):
    def apply():
        document = json.loads(Path("face-symbol.json").read_text())
        change(document)
        Path("face-symbol.json").write_text(json.dumps(document))

    return apply


def cut(name, size):
    return lambda: Path(name).write_bytes(Path(name).read_bytes()[:size])


def resave(change):
    return lambda: nd.save("face-0007.params", change(nd.load("face-0007.params")))


def too_large():
    with open("face-symbol.json", "ab") as file:
        file.truncate(files.MOST_JSON_BYTES + 1)


DAMAGE = {
    "no face-NNNN.params": lambda: Path("face-0007.params").unlink(),
    "face-0007.params is cut short": cut("face-0007.params", 999),
    "lacks fc7_bias": resave(lambda x: {k: v for k, v in x.items() if "fc7_b" not in k}),
    "none of the parameters": resave(lambda x: {"0.weight": nd.ones(1)}),
    "without names": resave(lambda x: list(x.values())),
    "operator fc7.*check --input and --params": resave(lambda x: x | {"arg:fc7_bias": nd.ones(9)}),
    "face-symbol.json is not a file": lambda: Path("face-symbol.json").unlink(),
    "face-symbol.json is damaged": cut("face-symbol.json", 999),
    "a symbol may have 128": too_large,
    "or is not an MXNet symbol": lambda: Path("face-symbol.json").write_text("[" * 10**6),
    "it has no 'nodes'": edit(lambda x: x.pop("nodes")),
    "does not come before it": edit(lambda x: x["nodes"][1].update(inputs=[[99, 0, 0]])),
    "lacks: Mish": edit(lambda x: x["nodes"][1].update(op="Mish")),
    "does not take the inputs": edit(lambda x: x["nodes"][1].update(inputs=[])),
    "an output that its node does not have": edit(lambda x: x.update(heads=[[1, 9, 0]])),
    "MXNet cannot load": edit(lambda x: x["nodes"][1].pop("name")),
}
MISTAKES = {
    "": "needs the input data",
    "--input image:1,3,8,8": "image is not in the model; its inputs are data",
    "--input fc7_bias:5": "fc7_bias is a parameter",
    "--input data:1,3,9,9": r"does not run on data of shape \(1, 3, 9, 9\)",
    "--input data:3,8,8": r"does not run on data of shape \(3, 8, 8\)",
    "--input data:0,3,8,8": "at least 1",
    "--input data:99999,3,999,999": "smaller batch",
    "--input data:1,3,8,8 --input data:1,3,8,8": "twice",
    "--input data:photo.npy": "photo.npy is neither a shape",
    "--input data:zeros.npy": "all the values of --input data are equal",
    "--input data:huge.npy": "beyond float32's range",
    "--input data:face-symbol.json": "not an array of numbers",
    "--input data:1,3,8,8 --layer fc2": "no layer fc2; .* fc7",
}


@pytest.mark.parametrize("name", ["check", "export -o model.onnx"])
@pytest.mark.parametrize("case", [*DAMAGE, *MISTAKES])
def test_bad_input_gets_one_line_and_nothing_is_written(face, command, capfd, name, case):
    DAMAGE.get(case, lambda: None)()
    np.save("zeros.npy", np.zeros((1, 3, 8, 8)))
    np.save("huge.npy", np.random.rand(1, 3, 8, 8) * -1e300)
    before = sorted(Path().iterdir())
    with pytest.raises(SystemExit, match=MISTAKES.get(case, case)) as stop:
        command(f"{name} {FACE}" if case in DAMAGE else f"{name} face-symbol.json {case}")
    assert "\n" not in stop.value.code and capfd.readouterr() == ("", "")
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize("name", ["check", "export -o model.onnx"])
@pytest.mark.parametrize(
    "path, cause",
    [
        ("typo", "there is no typo, and no typo-symbol.json"),
        ("alone.params", "weights without their graph"),
        (".", "holds a-symbol.json, b-symbol.json; give the one"),
        ("net.onnx", "not a model that MXNet has saved"),
    ],
)
def test_a_path_that_is_no_saved_model_gets_its_cause(command, name, path, cause):
    for file in "alone.params", "a-symbol.json", "b-symbol.json", "net.onnx":
        Path(file).touch()
    with pytest.raises(SystemExit, match=cause):
        command(f"{name} {path} --input 1,3")
