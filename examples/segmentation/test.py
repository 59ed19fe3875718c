"""Scores a segmentation model class by class, and draws what it sees. See docs/segmentation.md."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common

# isort: split
import cv2
import matplotlib
import mxnet as mx
import numpy as np
from PIL import Image

from segmentation import crops, models, scores
from segmentation.data import Split, open_split
from segmentation.options import IGNORE, parse_test_args

WINDOW_STRIDE = 2 / 3
WARMUP_BATCHES = 2
# Tab20 alternates dark and light shades; the dark ones go first, being easier to tell apart.
PALETTE = matplotlib.colormaps["tab20"](np.resize(np.r_[0:20:2, 1:20:2], 256), bytes=True)[:, :3]
PALETTE[IGNORE] = 0


def load_model(run: common.Run, classes: int) -> Any:
    args = run.args
    if not args.deploy:
        net = run.prepare(models.build(args, classes, run.devices))
        run.restore(net)
        return net
    graph, weights = (f"{args.model_prefix}-{end}" for end in ("symbol.json", "0000.params"))
    try:
        return run.prepare(mx.gluon.SymbolBlock.imports(graph, ["data"], weights, run.devices))
    except (AssertionError, mx.MXNetError) as error:
        raise common.InputError(
            f"cannot load {graph} with {weights}; check --model-prefix"
        ) from error


def predict_whole(run: common.Run, net: Any, image: np.ndarray, classes: int) -> np.ndarray:
    """Labels every pixel. The models take one size, so overlapping windows cover the image."""
    args, size = run.args, run.args.crop_size
    shape = crops.scaled_shape(image, args.base_size / max(image.shape[:2]))
    height, width = (args.height, args.width) if args.height else shape
    scaled = crops.resize(image, height, width)
    last = (max(0, height - size), max(0, width - size))
    starts = ([*range(0, end, round(size * WINDOW_STRIDE)), end] for end in last)
    corners = list(itertools.product(*starts))
    total = np.zeros((classes, last[0] + size, last[1] + size), np.float32)
    for first in range(0, len(corners), args.test_batch_size):
        batch = corners[first : first + args.test_batch_size]
        windows = np.stack([crops.window(scaled, top, left, size) for top, left in batch])
        for (top, left), logits in zip(batch, scores.predict(run, net, windows), strict=True):
            total[:, top : top + size, left : left + size] += logits
    planes = [cv2.resize(plane[:height, :width], image.shape[1::-1]) for plane in total]
    return np.argmax(planes, axis=0)


def predictions(run: common.Run, net: Any, data: Split) -> Iterator[tuple[np.ndarray, ...]]:
    """Each image with its true and its predicted labels."""
    args = run.args
    if args.view != "val":
        for image, truth in map(data.read, range(len(data.names))):
            yield image, truth, predict_whole(run, net, image, len(data.classes))
        return

    def load(index: int, rng: np.random.Generator) -> crops.Pair:
        return crops.centre_crop(data.read(index), args.crop_size)

    for images, masks in run.loader(load, len(data.names), args.test_batch_size, train=False):
        yield from zip(images, masks, scores.predict(run, net, images).argmax(1), strict=True)


def save_png(file: Path, pixels: np.ndarray) -> None:
    picture = Image.fromarray(pixels.astype(np.uint8))
    if pixels.ndim == 2:
        picture.putpalette(PALETTE.tobytes())
    with common.replacing(file) as scratch:
        picture.save(scratch)


def overlay(image: np.ndarray, *masks: np.ndarray) -> np.ndarray:
    """The image, and beside it a copy tinted by each mask."""
    return np.hstack([image, *(image // 2 + PALETTE[mask] // 2 for mask in masks)])


def evaluate(run: common.Run, net: Any, data: Split) -> None:
    args, classes, labelled = run.args, len(data.classes), run.args.view != "test"
    counts = np.zeros((classes, classes), np.int64)
    results = run.progress_bar(predictions(run, net, data), "Predicting", total=len(data.names))
    for index, (image, truth, predicted) in enumerate(results):
        counts += scores.confusion(truth, predicted, classes)
        name = f"{data.names[index]}.png"
        if args.view != "val":
            save_png(args.outdir / "masks" / name, predicted)
        if index < args.num_overlays:
            masks = (truth, predicted) if labelled else (predicted,)
            save_png(args.outdir / "overlays" / name, overlay(image, *masks))
    run.log(f"Pictures are in {args.outdir}")
    if labelled:
        width = max(map(len, ["class", *data.classes]))
        run.log(f"{'class':{width}}  IoU")
        for name, iou in zip(data.classes, scores.class_iou(counts), strict=True):
            run.log(f"{name:{width}}  {'absent' if np.isnan(iou) else format(iou, '.4f')}")
        run.report(scores.summary(counts))


def benchmark(run: common.Run, net: Any, args: argparse.Namespace) -> None:
    shape = (args.test_batch_size, args.crop_size, args.crop_size, 3)
    images = np.random.randint(0, 256, shape, np.uint8)
    for _ in range(WARMUP_BATCHES):
        scores.predict(run, net, images)
    start = time.perf_counter()
    for _ in run.progress_bar(range(args.num_iterations), "Timing"):
        scores.predict(run, net, images)
    run.report(
        {"images_per_sec": args.num_iterations * len(images) / (time.perf_counter() - start)}
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_test_args(argv)
    with common.Run(args) as run:
        data = open_split(args, args.split, masks=args.view != "test")
        run.log(f"{data.title}: {len(data.classes)} classes, {len(data.names)} images")
        run.use_classes(data.classes)
        net = load_model(run, len(data.classes))
        net.hybridize(static_alloc=True)
        if args.benchmark:
            benchmark(run, net, args)
        else:
            evaluate(run, net, data)


if __name__ == "__main__":
    main()
