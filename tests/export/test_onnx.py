"""Each operator's ONNX translation, ours or stock's, against MXNet at a batch size not yet seen."""

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from mxnet import nd
from mxnet import sym as F

from gluon_mp._export import to_onnx
from gluon_mp._export.stock_model import StockModel
from gluon_mp._export.to_onnx.builder import TRANSLATIONS

SAMPLE = (6, 7, 8)


def draw(name, shape):
    return np.random.default_rng(shape).normal(0, 2, shape).astype(np.float32)


def model_of(function):
    symbol = function(F.var("data"))
    symbol = F.Group(symbol) if isinstance(symbol, list) else symbol
    rng = np.random.default_rng(0)
    args, _, aux = symbol.infer_shape(data=(2, *SAMPLE))
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    params = {
        name: nd.array(rng.uniform(0.1 if "var" in name else -0.5, 0.5, shape))
        for name, shape in zip(names, args + aux, strict=True)
        if name != "data"
    }
    return StockModel(symbol, params, {"data": draw("data", (2, *SAMPLE))})


def convert(model):
    return to_onnx.convert(model, [f"y{i}" for i in range(len(model.symbol.list_outputs()))], draw)


def rows(x):
    return x.reshape((0, -3, 0))


def ids(x, count):
    return F.floor(F.sigmoid(x) * (count - 0.01))


def lengths(x, most):
    return 1 + ids(F.slice_axis(F.flatten(x), 1, 0, 1).reshape((-1,)), most)


def rnn(mode, layers, both):
    def function(x):
        state = F.zeros((layers * (1 + both), 0, 5))
        cell = {"state_cell": state + 0.5} if mode == "lstm" else {}
        options = {"state_size": 5, "num_layers": layers, "bidirectional": both, "mode": mode}
        return F.RNN(rows(x).swapaxes(0, 1), state=state, state_outputs=both, **cell, **options)

    return function


def nms(**options):
    def function(x):
        x = x.reshape((0, -1, 6))
        boxes = F.slice_axis(x, 2, 2, 6) / 4 + F.concat(
            F.zeros((1, 1, 2)), F.ones((1, 1, 2)), dim=2
        ).broadcast_like(F.slice_axis(x, 2, 2, 6))
        scores = F.round(F.slice_axis(x, 2, 1, 2) * 4)  # with ties
        table = F.concat(ids(F.slice_axis(x, 2, 0, 1), 4) - 1, scores, boxes, dim=2)
        return F.contrib.box_nms(table, overlap_thresh=0.3, **options)

    return function


def pooling(kind, **options):
    options = {"kernel": (3, 3), "stride": (2, 2), "pooling_convention": "full", **options}
    return lambda x: F.Pooling(x, pool_type=kind, **options)


def ssd(**options):
    def function(x):
        anchors = F.contrib.MultiBoxPrior(x, sizes=(0.3, 0.6), ratios=(1,), clip=True)
        scores = F.softmax(x.reshape((0, 3, 112)), axis=1)
        offsets = F.flatten(F.concat(x, F.slice_axis(x, 1, 0, 2)))
        return F.contrib.MultiBoxDetection(scores, offsets, anchors, **options)

    return function


def attention(x):
    packed = x.reshape((0, 7, 48)).swapaxes(0, 1)
    scores = F.contrib.interleaved_matmul_selfatt_qk(packed, heads=2)
    return F.contrib.interleaved_matmul_selfatt_valatt(packed, F.softmax(scores), heads=2)


CASES = {
    "convolution": lambda x: F.Convolution(
        x, kernel=(3, 2), stride=(2, 1), pad=(2, 1), dilate=(2, 2), num_filter=4, num_group=2
    ),
    "1-d convolution": lambda x: F.Convolution(
        rows(x), kernel=3, num_filter=4, layout="NCW", no_bias=1
    ),
    "deconvolution": lambda x: F.Deconvolution(
        x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), adj=(1, 0), num_filter=4
    ),
    "image transforms": lambda x: F.image.normalize(
        F.image.to_tensor(F.slice_axis(x, 3, 0, 3) * 99), (0.1, 0.2, 0.3), (1, 2, 3)
    ),
    "dense": lambda x: F.FullyConnected(x, num_hidden=4),
    "dense on the last axis": lambda x: F.FullyConnected(x, num_hidden=4, flatten=False),
    "BatchNorm with a fixed gamma": lambda x: F.BatchNorm(x),
    "BatchNorm on the last axis": lambda x: F.BatchNorm(x, fix_gamma=False, axis=-1),
    "GroupNorm": lambda x: F.GroupNorm(x, num_groups=3),
    "LayerNorm": lambda x: [F.LayerNorm(x), F.LayerNorm(x, axis=1, eps=0.1)],
    "InstanceNorm": lambda x: F.InstanceNorm(x),
    "LRN": lambda x: F.LRN(x, nsize=3, alpha=0.1),
    "L2Normalization": lambda x: [
        F.L2Normalization(x, mode=m, eps=0.1) for m in ("instance", "channel", "spatial")
    ],
    "Activation": lambda x: [
        F.Activation(x, k) for k in ("relu", "sigmoid", "tanh", "softrelu", "softsign")
    ],
    "LeakyReLU": lambda x: [
        F.LeakyReLU(x, act_type=k) for k in ("leaky", "elu", "selu", "gelu", "prelu")
    ],
    "max pooling": pooling("max"),
    "mean pooling": pooling("avg", pad=(1, 1)),
    "mean pooling without its padding": pooling("avg", pad=(1, 1), count_include_pad=False),
    "global pooling": pooling("avg", global_pool=1),
    "adaptive pooling": lambda x: F.contrib.AdaptiveAvgPooling2D(x, output_size=(3, 6)),
    "bilinear resize": lambda x: [
        F.contrib.BilinearResize2D(x, height=11, width=5, align_corners=a) for a in (True, False)
    ],
    "nearest upsampling": lambda x: F.UpSampling(x, scale=3, sample_type="nearest"),
    "bilinear upsampling": lambda x: [
        F.UpSampling(x, scale=s, sample_type="bilinear", num_filter=6, num_args=2) for s in (2, 3)
    ],
    "dropout": lambda x: F.Dropout(x, 0.5),
    "softmax": lambda x: [F.softmax(x * 50, axis=1), F.softmax(x), F.softmax(x, temperature=2)],
    "log_softmax": lambda x: [F.log_softmax(x * 50, axis=1), F.log_softmax(x)],
    "softmax with lengths": lambda x: F.softmax(
        F.flatten(x), lengths(x, 300).astype("int32"), use_length=True
    ),
    "SoftmaxActivation": lambda x: [
        F.SoftmaxActivation(x, mode=m) for m in ("instance", "channel")
    ],
    "embedding": lambda x: F.Embedding(ids(x, 9), input_dim=9, output_dim=3),
    "embedding of ids outside the table": lambda x: F.Embedding(
        F.floor(x * 3), input_dim=9, output_dim=3
    ),
    "attention": attention,
    "LSTM": rnn("lstm", 3, True),
    "GRU": rnn("gru", 2, True),
    "RNN with ReLU": rnn("rnn_relu", 1, False),
    "RNN with tanh": rnn("rnn_tanh", 2, False),
    "SequenceMask": lambda x: F.SequenceMask(x, lengths(x, 6), True, value=-3, axis=1),
    "SequenceReverse": lambda x: F.SequenceReverse(x.swapaxes(0, 1)),
    "SequenceLast": lambda x: [
        F.SequenceLast(x, lengths(x, 6), True, axis=1),
        F.SequenceLast(x.swapaxes(0, 1)),
    ],
    "NMS by class": nms(id_index=0),
    "NMS of the best few": nms(
        id_index=0, background_id=1, force_suppress=True, topk=9, valid_thresh=1
    ),
    "NMS of centres": nms(in_format="center", out_format="center"),
    "SSD's detections": ssd(threshold=0.6, nms_threshold=0.3),
    "SSD's best few detections": ssd(nms_topk=20, force_suppress=True, clip=False),
    "box_decode": lambda x: [
        F.contrib.box_decode(
            x.reshape((0, -1, 4)), F.var("a", shape=(1, 84, 4)), std0=0.1, clip=c, format=f
        )
        for c, f in [(-1, "center")]
    ],
    "box_decode from corners": lambda x: F.contrib.box_decode(
        x.reshape((0, -1, 4)), F.var("a", shape=(1, 84, 4)), std2=0.2, clip=0.5, format="corner"
    ),
    "pad": lambda x: [
        F.pad(x, mode=m, pad_width=(0, 0, 0, 0, 0, 1, 2, 3))
        for m in ("constant", "edge", "reflect")
    ],
    "slice": lambda x: [
        F.slice(x, (None, 0, 1, 2), (None, None, None, -1)),
        F.slice(x, (None, None), (None, None), (1, -2)),
    ],
    "slice_axis": lambda x: [F.slice_axis(x, -1, 1, None), F.slice_axis(x, 1, -3, -1)],
    "slice_like": lambda x: F.slice_like(x, F.slice_axis(x, 2, 0, 3), axes=(2, 3)),
    "Crop": lambda x: F.Crop(x, F.slice_axis(x, 2, 0, 3), offset=(2, 0)),
    "split": lambda x: [*F.split(x, 2, axis=-1), *F.split(x, 6, squeeze_axis=True), F.split(x, 1)],
    "shuffle": lambda x: x.reshape((0, -4, 3, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2)),
    "swapaxes from the end": lambda x: x.swapaxes(-1, 1),
    "reshape_like": lambda x: F.reshape_like(F.flatten(x), x),
    "squeeze": lambda x: F.squeeze(F.expand_dims(x, -1), -1),
    "two axes that follow the batch": lambda x: F.dot(
        F.flatten(x), F.flatten(x), transpose_b=True
    ).reshape((0, 0, 1)),
    "transpose": lambda x: [F.transpose(x), F.transpose(x, (0, 2, 3, 1))],
    "concat and stack": lambda x: [
        F.concat(x, x * 2, dim=-1),
        F.stack(x, -x, axis=1),
        F.add_n(x, x, x),
    ],
    "tile": lambda x: [F.tile(x, (2,)), F.tile(x, (2, 1, 1, 1, 1))],
    "repeat": lambda x: [F.repeat(x, 2, -2), F.repeat(x, 3, 1)],
    "reverse": lambda x: [F.reverse(x, 1), F.reverse(x, (1, 3))],
    "broadcast": lambda x: [
        (y := F.mean(x, 1, True)).broadcast_axes(1, 3),
        y.broadcast_to((0, 2, 0, 0)),
        y.broadcast_like(x),
    ],
    "reductions": lambda x: [
        f(x, axis=a, keepdims=k)
        for f in (F.sum, F.mean, F.max, F.min, F.prod)
        for a, k in [(1, False), ((2, 3), True), (-1, True)]
    ],
    "reductions with exclude": lambda x: [
        f(x, axis=0, exclude=True) for f in (F.sum, F.mean, F.max)
    ],
    "norm": lambda x: F.norm(x, axis=1),
    "argmax": lambda x: [F.argmax(x, 1), F.argmin(x, -1, True)],
    "topk": lambda x: [*F.topk(x, k=3, ret_typ="both"), F.topk(x, 1, 2), F.argsort(x)],
    "batch_dot": lambda x: [F.batch_dot(rows(x), rows(x), a, not a) for a in (True, False)],
    "take": lambda x: F.take(F.var("table", shape=(5, 3)), ids(x, 7)),
    "pick": lambda x: F.pick(x, ids(F.mean(x, 1), 8), axis=1),
    "one_hot": lambda x: [F.one_hot(ids(x, 4), 4), F.one_hot(F.floor(x), 3, 2, -1)],
    "sort": lambda x: [F.sort(x, -1), F.sort(x, 0, False)],
    "dot": lambda x: F.dot(x, F.var("table", shape=(8, 3))),
    "remainders": lambda x: [x % 3, x % -2, F.floor(x * 3) % (F.ones_like(x) * 2)],
    "rounding towards zero": lambda x: [F.trunc(x), F.fix(x)],
    "log1p of small values": lambda x: [F.log1p(F.abs(x) * s) / s for s in (1, 1e-6, 1e-9)],
    "comparisons of one shape": lambda x: [
        (a := F.floor(x)) > (b := F.ceil(x / 2)),
        a < b,
        a == b,
        a >= b,
        a <= b,
        a != b,
    ],
    "where": lambda x: F.where(x > 0, x, F.zeros_like(x) + F.ones_like(x) * 2),
    "clip": lambda x: F.clip(x + 3, 0, 6) / 6,
    "scalars": lambda x: [
        x + 1,
        x - 1,
        1 - x,
        x * 2,
        x / 3,
        3 / x,
        x**2,
        F.maximum(x, 1),
        F.minimum(x, 1),
    ],
    "comparisons with a scalar": lambda x: [
        (y := F.floor(x)) > 1,
        y < 1,
        y == 1,
        y >= 1,
        y <= 1,
        y != 1,
    ],
    "comparisons": lambda x: [
        getattr(F, f"broadcast_{k}")(F.floor(x), F.ceil(x / 2))
        for k in ("equal", "not_equal", "greater", "lesser", "greater_equal", "lesser_equal")
    ],
    "arithmetic": lambda x: [
        getattr(F, f"broadcast_{k}")(x, F.exp(F.mean(x, 1, True)))
        for k in ("add", "sub", "mul", "div", "minimum", "maximum", "mod")
    ],
    "functions": lambda x: [
        getattr(F, k)(F.abs(x) + 0.1)
        for k in (
            "sqrt",
            "rsqrt",
            "square",
            "log",
            "exp",
            "erf",
            "sin",
            "cos",
            "tanh",
            "sinh",
            "cosh",
            "sign",
            "round",
            "softsign",
            "reciprocal",
            "hard_sigmoid",
        )
    ],
    "arange": lambda x: [
        F.broadcast_add(x, F.arange(1, 17, 2)),
        F.broadcast_add(x, F.contrib.arange_like(x, axis=3)),
        F.broadcast_add(x, F.arange(8)),
    ],
    "arange over the batch": lambda x: F.slice_like(F.arange(256), x, axes=0),
    "casts": lambda x: F.BlockGrad(x.astype("int32").astype("float32")),
    "depth_to_space": lambda x: F.space_to_depth(F.depth_to_space(x.reshape((0, 8, 6, 7)), 2), 2),
}


NUMPY_CASES = {
    "arithmetic": lambda x: [x + (y := x.mean(1, keepdims=True)), x - y, x * y, x / F.np.exp(y)],
    "scalars": lambda x: [x + 1, x - 1, 1 - x, x * 2, x / 3, 3 / x, x**2, 2**x, x - x.mean()],
    "functions": lambda x: [
        getattr(F.np, k)(F.np.absolute(x))
        for k in ("log", "log1p", "sqrt", "square", "tanh", "sin", "cos", "negative", "floor")
    ],
    "activations": lambda x: [F.npx.relu(x), F.npx.sigmoid(x), F.npx.softmax(x)],
    "reductions": lambda x: [x.sum((1, 2)), x.max(-1), x.min(1, keepdims=True)],
    "movement": lambda x: [
        F.np.concatenate([x, x * 2], axis=2),
        F.np.concatenate([x, x * 2]),
        F.np.stack([x, -x], 1),
        x.transpose(0, 2, 3, 1),
        x.transpose(),
        x.reshape(-1, 42, 8),
        F.npx.reshape(x, (-2, -1)),
        F.np.squeeze(F.np.expand_dims(x, 1), 1),
    ],
    "products": lambda x: [
        F.np.matmul(x, F.np.swapaxes(x, 2, 3)),
        F.np.dot(x, F.var("table", shape=(8, 3)).as_np_ndarray()),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_each_operator_gives_mxnets_result_at_any_batch_size(name):
    compare_at_another_batch_size(model_of(CASES[name]))


@pytest.mark.parametrize("name", NUMPY_CASES)
def test_numpy_modes_operators_do_too(name):
    def function(x):
        return [y.as_nd_ndarray() for y in NUMPY_CASES[name](x.as_np_ndarray())]

    with mx.util.np_shape(True):
        compare_at_another_batch_size(model_of(function))


def compare_at_another_batch_size(model):
    session = onnxruntime.InferenceSession(convert(model).proto.SerializeToString())
    x = draw("data", (5, *SAMPLE))
    for actual, expected in zip(session.run(None, {"data": x}), model({"data": x}), strict=True):
        assert actual.shape == expected.shape and actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_all_that_cannot_be_converted_is_named_at_once():
    def function(x):
        pooled = F.Pooling(F.gamma(x), kernel=(2, 2), pool_type="sum")
        return F.broadcast_add(F.cbrt(pooled), F.random.normal(shape=(1,)))

    names = r"ONNX: Pooling \(pool_type=sum\), _random_normal, cbrt, gamma$"
    with pytest.raises(to_onnx.ExportError, match=names):
        convert(model_of(function))


def test_a_wrong_translation_is_named_even_if_a_detector_finds_nothing(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "relu", lambda n: n.inputs[0])
    model = model_of(lambda x: nms(valid_thresh=1e9)(F.relu(x, name="culprit")))
    assert (model(model.inputs)[0] == -1).all()
    with pytest.raises(to_onnx.ExportError, match=r"operator relu \(node culprit\) differs"):
        convert(model)


def test_near_ties_may_change_places_if_each_operator_agrees(monkeypatch):
    def nearly(n):
        return n.make("Add", n.inputs[0], n.constant(np.arange(8) * 1e-5))

    monkeypatch.setitem(TRANSLATIONS, "BlockGrad", nearly)
    proved = convert(model_of(lambda x: F.argmax(F.BlockGrad(1 + x * 1e-6), -1)))
    assert proved.reordered_by == "argmax" and 0 < proved.error < 1e-4


def test_a_model_with_its_batch_size_built_in_keeps_it():
    proved = convert(model_of(lambda x: F.relu(x.reshape((2, -1))).reshape((2, 336))))
    session = onnxruntime.InferenceSession(proved.proto.SerializeToString())
    assert not proved.has_free_batch and session.get_inputs()[0].shape == [2, *SAMPLE]
