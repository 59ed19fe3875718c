"""One MXNet side of steps.py: `mxnet_side.py WORKLOAD SIDE FOLDER`."""

import gluon_mp  # isort: skip  (for its import shim; importing it changes nothing in MXNet)

import importlib
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from sides.mxnet_programs import bucketing_step, forecasting_step, module_step
from sides.mxnet_sequences import sequence_step
from sides.mxnet_serving import serving_step
from sides.worker import peak_bytes, serve
from sides.workloads import HEADS, SEQUENCE_MODELS, WIDTH, WORDS, Workload, parse


class EncoderLayer(gluon.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.merge = nn.Dense(3 * WIDTH, flatten=False), nn.Dense(WIDTH, flatten=False)
        self.widen, self.narrow = nn.Dense(4 * WIDTH, flatten=False), nn.Dense(WIDTH, flatten=False)
        self.first_norm, self.second_norm = nn.LayerNorm(), nn.LayerNorm()
        self.gelu, self.dropout = nn.GELU(), nn.Dropout(0.1)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        query, key, value = (
            part.reshape((0, 0, HEADS, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0))
            for part in F.split(self.mix(x), 3, axis=-1)
        )
        scores = F.batch_dot(query * (WIDTH // HEADS) ** -0.5, key, transpose_b=True)
        heads = F.batch_dot(self.dropout(F.softmax(scores)), value).reshape((-4, -1, HEADS, 0, 0))
        attended = self.merge(heads.transpose((0, 2, 1, 3)).reshape((0, 0, -3)))
        x = self.first_norm(x + self.dropout(attended))
        return self.second_norm(
            x + self.dropout(self.narrow(self.dropout(self.gelu(self.widen(x)))))
        )


class SentenceCnn(gluon.HybridBlock):
    """Kim's sentence classifier, at the sizes of MXNet's `cnn_text_classification` example."""

    def __init__(self, length: int, width: int = 300) -> None:
        super().__init__()
        self.words, self.branches = nn.Embedding(WORDS, width), gluon.contrib.nn.HybridConcurrent(1)
        for height in (3, 4, 5):
            branch = nn.HybridSequential()
            branch.add(nn.Conv2D(100, (height, width), activation="relu"))
            branch.add(nn.MaxPool2D((length - height + 1, 1)))
            self.branches.add(branch)
        self.dropout, self.scores = nn.Dropout(0.5), nn.Dense(2)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.scores(self.dropout(self.branches(F.expand_dims(self.words(x), 1))))


def build(work: Workload) -> gluon.HybridBlock:
    net = nn.HybridSequential()
    if work.model == "transformer":
        net.add(*(EncoderLayer() for _ in range(work.layers)))
    elif work.model == "sentence_cnn":
        net.add(SentenceCnn(work.size))
    elif work.model == "lenet":
        net.add(nn.Conv2D(6, 5, padding=2, activation="sigmoid"), nn.AvgPool2D())
        net.add(nn.Conv2D(16, 5, activation="sigmoid"), nn.AvgPool2D())
        net.add(nn.Dense(120, "sigmoid"), nn.Dense(84, "sigmoid"), nn.Dense(10))
    elif work.model == "mlp":
        net.add(*(nn.Dense(work.size, activation="relu") for _ in range(2)), nn.Dense(10))
    else:
        options = {"pretrained_base": False, "crop_size": work.size} if work.is_segmentation else {}
        net = importlib.import_module("gluoncv.model_zoo").get_model(
            work.model, pretrained=False, **options
        )
    net.initialize(mx.init.Xavier(magnitude=2))
    return net


def listed(outputs: Any) -> list[nd.NDArray]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def training_step(work: Workload, net: gluon.HybridBlock, trainer_class: Any) -> Callable[[], None]:
    x = nd.random.normal(shape=work.input_shape)
    if work.model == "sentence_cnn":
        x = nd.random.uniform(0, WORDS, x.shape).floor()
    labels = nd.zeros((work.batch, work.size, work.size) if work.is_segmentation else work.batch)
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss(axis=1)
    optimizer: tuple[str, dict[str, float]] = ("sgd", {"learning_rate": 1e-4, "momentum": 0.9})
    if work.model == "transformer":
        labels, loss_function = nd.random.normal(shape=x.shape), gluon.loss.L2Loss()
        optimizer = ("adam", {"learning_rate": 1e-5})
    loss_function.hybridize()
    trainer = trainer_class(net.collect_params(), *optimizer)

    def step() -> None:
        with autograd.record():
            losses = [loss_function(y, labels) for y in listed(net(x))]
        autograd.backward(losses)
        trainer.step(work.batch)
        nd.waitall()

    return step


class AnySize(gluon.HybridBlock):
    """A GluonCV segmenter whose scores have the size of the image that it is given."""

    def __init__(self, net: gluon.HybridBlock) -> None:
        super().__init__()
        self.net = net

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        scores = self.net.head(self.net.base_forward(x)[1])
        return F.contrib.BilinearResize2D(scores, x, mode="like")


def new_sizes_step(
    work: Workload, segmenter: gluon.HybridBlock, trainer_class: Any
) -> Callable[[], None]:
    """The first three steps after `hybridize`, each on an image of a new size."""
    segmenter(nd.zeros(work.input_shape))
    net, loss_function = AnySize(segmenter), gluon.loss.SoftmaxCrossEntropyLoss(axis=1)
    loss_function.hybridize()
    params = net.collect_params("(?!.*fcnhead1)")  # the auxiliary head is left out
    trainer = trainer_class(params, "sgd", {"learning_rate": 1e-4, "momentum": 0.9})
    heights = range(work.size * 2 // 3, work.size * 3 // 2)
    sizes = [(height, work.size**2 // height + more) for height in heights for more in range(4)]
    random.Random(0).shuffle(sizes)

    def step() -> None:
        net.hybridize()
        for size in sizes.pop(), sizes.pop(), sizes.pop():
            x, labels = (
                nd.random.normal(shape=(work.batch, 3, *size)),
                nd.zeros((work.batch, *size)),
            )
            with autograd.record():
                loss = loss_function(net(x), labels)
            loss.backward()
            trainer.step(work.batch)
            nd.waitall()

    return step


def describe(work: Workload, net: gluon.HybridBlock, folder: Path) -> None:
    """Saves the graph for PyTorch's side."""
    symbol = mx.sym.Group(listed(net(mx.sym.var("data"))))
    (folder / "graph.json").write_text(symbol.tojson())
    internals = symbol.get_internals()
    shapes = dict(
        zip(internals.list_outputs(), internals.infer_shape(data=work.input_shape)[1], strict=True)
    )
    (folder / "shapes.json").write_text(json.dumps(shapes))


def main() -> None:
    work, side, folder = parse(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    trainer_class, stock_amp = gluon.Trainer, importlib.import_module("mxnet.contrib.amp")
    if side == "ours" and work.program != "converted":
        gluon_mp.amp.init("bfloat16", layout_optimization=True)
        trainer_class = gluon_mp.Trainer
    elif side == "stock AMP" and work.train:
        stock_amp.init("bfloat16")
    if work.library:
        importlib.import_module(work.library)
    facts: dict[str, float] = {"idle": peak_bytes()}
    if work.model in SEQUENCE_MODELS:
        return serve(sequence_step(work, trainer_class), **facts)
    if work.program == "gluonts":
        return serve(forecasting_step(work, trainer_class), **facts)
    if work.model == "buckets":
        return serve(bucketing_step(work), **facts)
    mx.random.seed(0)
    net = build(work)
    if work.recomputes and side == "ours":
        gluon_mp.recompute(net)
    if work.varies:
        return serve(new_sizes_step(work, net, trainer_class), **facts)
    if side == "fp32" and work.has_torch_twin:
        describe(work, net, folder)
    if work.program:
        converts = side == "ours" and work.program == "converted"
        return serve(module_step(work, net(mx.sym.var("data")), converts), **facts)
    net.hybridize(work.hybridize, static_alloc=True, static_shape=True)
    if work.train:
        return serve(training_step(work, net, trainer_class), **facts)
    return serve(serving_step(work, net, side, folder), **facts)


if __name__ == "__main__":
    main()
