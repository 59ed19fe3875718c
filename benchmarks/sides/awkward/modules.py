"""Programs that use the Module API."""

import logging
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet import gluon, nd, sym
from mxnet.contrib import quantization

from sides.awkward.training import Step, module_training

PHOTOS = [(1, 3, side, side + 32) for side in (128, 160, 192, 224)]
BATCHES = [(1, 3, 112, 112), (4, 3, 112, 112)]


def _predictor(symbol: sym.Symbol, shape: tuple[int, ...]) -> mx.mod.Module:
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", shape)], for_training=False)
    return module


def serving(shapes: Sequence[tuple[int, ...]], as_module: bool) -> Step:
    """Serves a ResNet-18 on inputs of these shapes in turn."""
    net = gluon.model_zoo.vision.resnet18_v1()
    images = [nd.random.normal(shape=shape) for shape in shapes]
    if not as_module:
        net.initialize(mx.init.Xavier())
        net.hybridize(static_alloc=True)
        return lambda: [net(x).asnumpy() for x in images]
    module = _predictor(net(sym.var("data")), shapes[-1])
    module.init_params(mx.init.Xavier())
    return lambda: [module.predict(x).asnumpy() for x in images]


def quantized() -> Step:
    """Serves a ResNet-18 that stock has quantized to int8."""
    symbol = gluon.model_zoo.vision.resnet18_v1()(sym.var("data"))
    x = nd.random.normal(shape=(1, 3, 224, 224))
    module = _predictor(symbol, x.shape)
    module.init_params(mx.init.Xavier())
    symbol, *parameters = quantization.quantize_model_mkldnn(
        symbol,
        *module.get_params(),
        label_names=None,
        calib_mode="naive",
        calib_data=mx.io.NDArrayIter(x),
        quantized_dtype="auto",
        logger=logging.getLogger("quantization"),
    )
    module = _predictor(symbol, x.shape)
    module.set_params(*parameters)
    return lambda: module.predict(x).asnumpy()


def dropped_modules() -> Step:
    """Makes 20 Modules, each of which serves one request and is dropped."""
    x = nd.random.normal(shape=(4, 16, 32, 32))

    def serve_once() -> Any:
        hidden = sym.var("data")
        for i in range(3):
            hidden = sym.Convolution(hidden, num_filter=128, kernel=(3, 3), name=f"conv{i}")
        module = _predictor(sym.relu(hidden), x.shape)
        module.init_params(mx.init.Xavier())
        module.predict(x).wait_to_read()

    return lambda: [serve_once() for _ in range(20)]


def capsules(batch: int = 4) -> Step:
    """Sabour's capsule network for MNIST, with three rounds of routing."""

    def squashed(x: Any) -> Any:
        squares = sym.sum(sym.square(x), axis=-1, keepdims=True)
        return sym.broadcast_mul(x, sym.sqrt(squares + 1e-8) / (1 + squares))

    image = sym.var("data")
    x = sym.relu(sym.Convolution(image, num_filter=256, kernel=(9, 9)))
    x = sym.Convolution(x, num_filter=256, kernel=(9, 9), stride=(2, 2))
    poses = squashed(x.reshape((batch, 1152, 1, 1, 8))).tile((1, 1, 10, 1, 1))
    weight = sym.var("votes_weight", shape=(1, 1152, 10, 8, 16)).tile((batch, 1, 1, 1, 1))
    votes, logits = sym.linalg.gemm2(poses, weight), sym.zeros((batch, 1152, 10, 1, 1))
    for _ in range(3):
        shares = sym.broadcast_mul(sym.softmax(logits, axis=2), votes)
        digits = squashed(sym.sum(shares, axis=1, keepdims=True))
        logits = logits + sym.sum(sym.broadcast_mul(digits, votes), axis=-1, keepdims=True)
    x = digits.flatten()
    for units, activation in (512, "relu"), (1024, "relu"), (784, "sigmoid"):
        x = sym.Activation(sym.FullyConnected(x, num_hidden=units), activation)
    loss = sym.make_loss(sym.square(x - image.flatten()).mean())
    return module_training(loss, {"data": nd.random.uniform(shape=(batch, 1, 28, 28))}, {})


def wide_and_deep(batch: int = 100) -> Step:
    """A linear model of sparse features, beside a small network on sparse embeddings."""
    weight = sym.var("wide_weight", shape=(3000, 2), stype="row_sparse")
    wide = sym.sparse.dot(sym.var("crosses", stype="csr"), weight)
    features = [sym.var("numbers")]
    for i, column in enumerate(sym.split(sym.var("categories"), 2, squeeze_axis=True)):
        table = sym.var(f"table{i}_weight", stype="row_sparse")
        features.append(sym.contrib.SparseEmbedding(column, table, input_dim=1000, output_dim=8))
    x = sym.concat(*features)
    for units in 50, 100:
        x = sym.relu(sym.FullyConnected(x, num_hidden=units))
    loss = sym.SoftmaxOutput(wide + sym.FullyConnected(x, num_hidden=2), name="softmax")
    data = {
        "crosses": (nd.random.uniform(shape=(batch, 3000)) < 0.002).tostype("csr"),
        "numbers": nd.random.normal(shape=(batch, 38)),
        "categories": nd.random.uniform(0, 999, (batch, 2)).floor(),
    }
    return module_training(loss, data, {"softmax_label": nd.zeros(batch)})
