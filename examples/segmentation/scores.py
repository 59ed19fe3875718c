"""Predictions, and how well they match the masks."""

from typing import Any

import numpy as np

import common

from .options import IGNORE


def predict(run: common.Run, net: Any, images: np.ndarray) -> np.ndarray:
    """The main head's logits for a batch of RGB bytes."""
    outputs = [net(part) for part in run.split(common.to_network_input(images))]
    return np.concatenate(
        [(heads[0] if isinstance(heads, list | tuple) else heads).asnumpy() for heads in outputs]
    )


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts of labelled pixels, by true class and then by predicted class."""
    labelled = truth != IGNORE
    cells = truth[labelled].astype(np.int64) * classes + predicted[labelled]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def class_iou(counts: np.ndarray) -> np.ndarray:
    """NaN for a class that is neither present nor predicted."""
    hits = counts.diagonal()
    with np.errstate(invalid="ignore"):
        return hits / (counts.sum(0) + counts.sum(1) - hits)


def summary(counts: np.ndarray) -> dict[str, float]:
    if not counts.sum():
        raise common.InputError(f"every pixel of the masks is {IGNORE}, so nothing can be scored")
    return {"val_pixacc": counts.trace() / counts.sum(), "val_miou": np.nanmean(class_iou(counts))}
