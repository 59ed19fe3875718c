"""A run of `classify` or `segment`, opened from its folder."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mxnet as mx

from .. import common
from ..classification import classifiers
from ..common import folder
from ..common.images import IMAGENET_MEAN, IMAGENET_STD
from ..common.user_files import load_for_inference
from ..errors import InputError
from ..segmentation import scores, segmenters

RUN_HELP = "a run's folder, for its final weights; or a file in it, such as best.params"
_CLASSIFIER = (
    *("model", "use_se", "use_gn", "batch_norm", "last_gamma"),
    *("input_size", "crop_ratio", "rgb_mean", "rgb_std", "classes"),
)
_SEGMENTER = (
    *("model", "backbone", "stem", "aux"),
    *("base_size", "crop_size", "rgb_mean", "rgb_std", "classes"),
)
#: What the first release's runs do not record.
_IMPLIED = {"stem": None, "rgb_mean": IMAGENET_MEAN, "rgb_std": IMAGENET_STD}


@dataclass(frozen=True)
class Trained:
    file: Path
    segments: bool
    #: The run's flags for its model and its input, and its classes.
    args: argparse.Namespace

    @classmethod
    def at(cls, place: Path) -> "Trained":
        if not place.exists():
            raise InputError(f"there is no run at {place}; name a run's --save-dir")
        home = place if place.is_dir() else place.parent
        file = folder.final_weights(home) if place.is_dir() else place
        saved = _IMPLIED | folder.read_arguments(home)
        for segments, names in ((False, _CLASSIFIER), (True, _SEGMENTER)):
            if saved.keys() >= set(names):
                return cls(file, segments, argparse.Namespace(**{k: saved[k] for k in names}))
        raise InputError(
            f"{home} is not a run of gluon-mp classify or segment: "
            f"it has no {folder.ARGUMENTS} that describes such a model"
        )

    @property
    def size(self) -> int:
        """The side of the network's input."""
        return self.args.crop_size if self.segments else self.args.input_size

    def load(self, devices: list[mx.Context]) -> mx.gluon.Block:
        """The model, in float32."""
        args = argparse.Namespace(**vars(self.args), syncbn=False, pretrained=False)
        build = segmenters.build if self.segments else classifiers.build
        net = build(args, len(args.classes), devices)
        if self.file.suffix == ".params":
            common.load_weights(net, self.file, devices)
        else:
            averaged = bool(folder.read_arguments(self.file.parent).get("ema"))
            load_for_inference(net, self.file, averaged)
        return net

    def description(self) -> dict[str, Any]:
        """What another program needs to know to feed the model and to read its answers."""
        args = self.args
        if self.segments:
            geometry = {
                "steps": "scale the long side to base_size; cover that with windows of input_size, "
                "window_stride apart and padded with black; add up their logits",
                "base_size": args.base_size,
                "window_stride": round(self.size * scores.WINDOW_STRIDE),
            }
        else:
            geometry = {
                "steps": "take the central square of crop_ratio times the short side; "
                "scale it to input_size",
                "crop_ratio": args.crop_ratio,
            }
        preprocessing = {
            **geometry,
            "input_size": self.size,
            "interpolation": "bilinear, as cv2.resize",
            "input": "float32 NCHW: (RGB from 0 to 255 - mean) / std",
            "mean": list(args.rgb_mean),
            "std": list(args.rgb_std),
        }
        task = "segmentation" if self.segments else "classification"
        return {"task": task, "classes": args.classes, "preprocessing": preprocessing}
