"""Trains FCN, PSPNet or DeepLabV3, in float32 or mixed precision. See docs/segmentation.md."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common

# isort: split
import mxnet as mx
import numpy as np

from gluon_mp import amp
from segmentation import crops, models, scores
from segmentation.data import Split, open_split
from segmentation.options import parse_train_args

POLY_POWER = 0.9


def train_step(
    run: common.Run, net: Any, trainer: Any, loss_fn: Any, images: np.ndarray, masks: np.ndarray
) -> float:
    """Updates the weights from one batch, and returns its mean loss."""
    inputs, labels = run.split(common.to_network_input(images)), run.split(masks.astype(np.float32))
    with mx.autograd.record():
        losses = [loss_fn(y, *net(x)) for x, y in zip(inputs, labels, strict=True)]
        with amp.scale_loss(losses, trainer) as scaled:
            mx.autograd.backward(scaled)
    trainer.step(len(losses))  # each device's loss is already a mean
    return float(np.mean([loss.asscalar() for loss in losses]))


def evaluate(run: common.Run, net: Any, data: Split) -> dict[str, float]:
    args, classes = run.args, len(data.classes)

    def load(index: int, rng: np.random.Generator) -> crops.Pair:
        return crops.centre_crop(data.read(index), args.crop_size)

    counts = np.zeros((classes, classes), np.int64)
    loader = run.loader(load, len(data.names), args.test_batch_size, train=False)
    for images, masks in run.progress_bar(loader, "Validation"):
        counts += scores.confusion(masks, scores.predict(run, net, images).argmax(1), classes)
    return scores.summary(run.cluster.sum(counts))


def train(run: common.Run, net: Any, data: Split) -> None:
    args = run.args

    def load(index: int, rng: np.random.Generator) -> crops.Pair:
        return crops.random_crop(data.read(index), args.base_size, args.crop_size, rng)

    loader = run.loader(load, len(data.names), args.batch_size, train=True)
    val = None if args.no_val else open_split(args, "val")
    loss_fn = models.SegmentationLoss(args.aux_weight)
    loss_fn.hybridize(args.mode != "imperative")
    if args.no_wd:
        net.collect_params(".*beta|.*gamma|.*bias").setattr("wd_mult", 0.0)
    options = common.optimizer_options(args.optimizer, args.lr, args.weight_decay, args.momentum)
    trainer = run.trainer(net.collect_params(), args.optimizer, options)
    schedule = common.Schedule("poly", args.lr, args.epochs, args.warmup_epochs, power=POLY_POWER)

    for _ in run.epochs(args.epochs, net, trainer, first=args.start_epoch):
        for images, masks in run.batches(loader):
            trainer.set_learning_rate(schedule(run.position))
            run.record(
                len(images), train_loss=train_step(run, net, trainer, loss_fn, images, masks)
            )
        run.end_epoch(**(evaluate(run, net, val) if val else {}))
        if run.is_best("val_miou"):
            run.save("best.params", net.save_parameters)
    run.save("final.params", net.save_parameters)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_train_args(argv)
    with common.Run(args) as run:
        data = open_split(args, "val" if args.eval else args.train_split)
        run.log(f"{data.title}: {len(data.classes)} classes, {len(data.names)} images")
        run.use_classes(data.classes)
        net = models.build(args, len(data.classes), run.devices)
        if (args.backbone_params or args.pretrained_base) and not args.resume:
            models.load_backbone(net, args, run.devices)
        run.prepare(net).hybridize(args.mode != "imperative", static_alloc=True, static_shape=True)
        if args.eval:
            run.restore(net)
            run.report(evaluate(run, net, data))
        else:
            train(run, net, data)


if __name__ == "__main__":
    main()
