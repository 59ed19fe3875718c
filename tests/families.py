"""A member of every GluonCV family that builds offline, and its gradients against fp32's.

`python -m tests.families` sweeps them all, eager and hybridized, in both dtypes, with and without
the layout pass, and prints the table that docs/accuracy.md describes. The suite runs a few.
"""

import contextlib
import json
import os
import subprocess
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import gluon_mp

# isort: split
import mxnet as mx
import numpy as np
from gluoncv import model_zoo
from gluoncv.model_zoo import model_store
from mxnet import autograd, nd
from mxnet.gluon import nn

from gluon_mp import amp
from tests.support import ROUNDING, exact, floats

NO_BASE = {"pretrained_base": False}


def images(size, batch=2):
    return (batch, 3, size, size)


def segmenter(size=64):
    return {**NO_BASE, "crop_size": size}, images(size)


FAMILIES = {
    "resnet18_v1": ({}, images(64)),
    "resnet18_v2": ({}, images(64)),
    "resnet50_v1d": ({}, images(64)),
    "resnext50_32x4d": ({}, images(64)),
    "se_resnet18_v1": ({}, images(64)),
    "resnest14": ({}, images(64)),
    "senet_154": ({}, images(32)),
    "cifar_resnet20_v1": ({}, images(32)),
    "cifar_wideresnet16_10": ({}, images(32)),
    "cifar_resnext29_32x4d": ({}, images(16)),
    "cifar_residualattentionnet56": ({}, images(32)),
    "vgg11_bn": ({}, images(32)),
    "alexnet": ({}, images(96)),
    "densenet121": ({}, images(224, 1)),
    "squeezenet1.1": ({}, images(224, 1)),
    "googlenet": ({}, images(224, 1)),
    "inceptionv3": ({}, images(299, 1)),
    "xception": ({}, images(64)),
    "darknet53": ({}, images(64)),
    "mobilenet0.5": ({}, images(64)),
    "mobilenetv2_0.5": ({}, images(64)),
    "mobilenetv3_small": ({}, images(64)),
    "shufflenet_v1": ({}, images(64)),
    "shufflenet_v2": ({}, images(64)),
    "nasnet_4_1056": ({}, images(224, 1)),
    "dla34": ({}, images(224, 1)),
    "hrnet_w18_small_v1_c": ({}, images(64)),
    "fcn_resnet50_voc": segmenter(),
    "psp_resnet50_ade": segmenter(),
    "deeplab_resnet50_ade": segmenter(),
    "deeplab_v3b_plus_wideresnet_citys": segmenter(16),
    "icnet_resnet50_citys": segmenter(128),
    "fastscnn_citys": segmenter(128),
    "danet_resnet50_citys": segmenter(),
    "ssd_300_mobilenet0.25_voc": (NO_BASE, images(300, 1)),
    "yolo3_mobilenet0.25_voc": (NO_BASE, images(96)),
    "center_net_resnet18_v1b_voc": (NO_BASE, images(64)),
    "faster_rcnn_resnet50_v1b_voc": (NO_BASE, images(96, 1)),
    "simple_pose_resnet18_v1b": (NO_BASE, images(64)),
    "mobile_pose_mobilenetv3_small": (NO_BASE, images(64)),
    "alpha_pose_resnet101_v1b_coco": (NO_BASE, images(32)),
    "c3d_kinetics400": ({}, (1, 3, 16, 112, 112)),
    "r2plus1d_resnet18_kinetics400": (NO_BASE, (1, 3, 16, 112, 112)),
    "p3d_resnet50_kinetics400": (NO_BASE, (1, 3, 16, 32, 32)),
    "i3d_nl5_resnet50_v1_kinetics400": (NO_BASE, (1, 3, 16, 64, 64)),
    "slowfast_4x16_resnet50_kinetics400": (NO_BASE, (1, 3, 36, 32, 32)),
}


class Figures(NamedTuple):
    #: Of all gradients as one vector.
    cosine: float
    norm_ratio: float
    #: The relative error of each parameter's gradient alone.
    errors: dict[str, float]
    #: Each gradient's length against the true one's, for those that are not about zero.
    lengths: dict[str, float]

    @property
    def is_close(self):
        return self.cosine > 0.98 and abs(self.norm_ratio - 1) < 0.1

    def faults(self, control):
        """The gradients that are further off than rounding explains.

        In a random network, one ReLU that flips can turn a small layer's gradient. `control` holds
        the figures of stock fp32 with rounded values, which show the layers where it does. There
        the error may exceed that of a gradient of zeros, so the length has a bound of its own.
        """
        far = {n for n, e in self.errors.items() if not e < 0.3 + 2 * control.errors[n]}
        return far | {n for n, x in self.lengths.items() if not x > min(1, control.lengths[n]) / 4}


def compare(actual, expected, resolution=0.0):
    """A gradient under `resolution` of the whole is measured against that much."""
    assert actual.keys() == expected.keys()
    whole, expected_whole = (np.concatenate(list(each.values())) for each in (actual, expected))
    length, expected_length = np.linalg.norm(whole), np.linalg.norm(expected_whole)
    least = max(resolution * expected_length, 1e-30)
    errors = {
        name: float(np.linalg.norm(actual[name] - value) / max(np.linalg.norm(value), least))
        for name, value in expected.items()
    }
    lengths = {
        name: float(np.linalg.norm(actual[name]) / size)
        for name, value in expected.items()
        if (size := np.linalg.norm(value)) > ABOUT_ZERO * expected_length
    }
    cosine = whole @ expected_whole / (length * expected_length)
    return Figures(float(cosine), float(length / expected_length), errors, lengths)


#: float16 loses a gradient that is this much smaller than the rest, whatever the loss scale.
ABOUT_ZERO = 2.0**-20
RESOLUTION = {"bfloat16": 0.0, "float16": ABOUT_ZERO}


def _is_finite(gradients):
    return all(np.isfinite(gradient).all() for gradient in gradients.values())


class _Initializer(mx.init.MSRAPrelu):
    def _init_weight(self, name, array):
        if array.ndim > 1:
            return super()._init_weight(name, array)
        array[:] = float(name.endswith(("gamma", "var", "scale")))


def build(name, initializer=None):
    # A few of GluonCV's builders download a backbone whatever they are told.
    offline = mock.patch.object(model_store, "download", side_effect=OSError("no downloads"))
    with warnings.catch_warnings(), offline, contextlib.redirect_stdout(None):
        warnings.simplefilter("ignore")
        net = model_zoo.get_model(name, pretrained=False, **FAMILIES[name][0])
        if initializer:
            net.initialize(initializer)
    return net


class Subject:
    """A model with random weights, and its gradient in stock fp32."""

    def __init__(self, name):
        shape = FAMILIES[name][1]
        mx.random.seed(0)
        np.random.seed(0)
        self.net = build(name, _Initializer(factor_type="in", slope=0.5))
        self.x = exact(shape)
        # Detectors give their raw predictions in training mode only; so that mode is used, with
        # BatchNorm held to its running statistics and Dropout off.
        self.net.apply(_make_deterministic)
        self.forward = self.net
        if name.startswith("faster_rcnn"):
            self.forward = lambda x: self.net.rpn(self.net.features(x), nd.zeros_like(x))[2:4]
        if name.startswith("yolo"):
            self.forward = self._yolo_losses
        self.expected = self.gradient()
        # With nothing to normalise them, the outputs of some random networks outgrow float16, or
        # saturate so that a few pixels make the whole gradient.
        while self.is_wild:
            self.damp(0.8)
        if name.startswith("danet"):  # its channel attention sums squares, which outgrow it sooner
            self.damp(0.64)

    def damp(self, factor):
        for param in self.weights():
            param.set_data(param.data() * factor)
        self.expected = self.gradient()

    def _yolo_losses(self, x):
        anchors = sum(3 * (x.shape[2] // stride) ** 2 for stride in (8, 16, 32))
        targets = [nd.ones((len(x), anchors, size)) for size in (1, 2, 2, 2, len(self.net.classes))]
        return [loss / anchors for loss in self.net(x, nd.zeros((len(x), 1, 4)), *targets)]

    def weights(self):
        return [p for p in self.net.collect_params(".*weight").values() if p._data]

    def gradient(self, scale=1.0):
        """Each parameter's gradient for a fixed random direction in the outputs."""
        with autograd.record():
            outputs = [y for y in _flatten(self.forward(self.x)) if y.dtype == np.float32]
            terms = [
                (y * exact(y.shape, i).as_in_context(y.context)).sum() / y.size**0.5
                for i, y in enumerate(outputs)
            ]
            loss = nd.add_n(*terms) * scale
        loss.backward()
        self.is_wild = any(_is_wild(floats(y)) for y in outputs)
        params = [p for p in self.net.collect_params().values() if p.grad_req != "null" and p._data]
        return {p.name: floats(p.grad()).ravel().astype("float64") / scale for p in params}

    def scaled_gradient(self, scale=1024.0):
        while not _is_finite(gradient := self.gradient(scale)) and scale > 2.0**-12:
            scale /= 32  # as a dynamic loss scale would
        return gradient

    def under_amp(self, dtype, hybrid, layout):
        amp.init(dtype, layout_optimization=layout)
        self.net.hybridize(hybrid)
        try:
            gradient = self.scaled_gradient() if dtype == "float16" else self.gradient()
            return compare(gradient, self.expected, RESOLUTION[dtype])
        finally:
            amp.reset()
            self.net.hybridize(False)

    def portable(self, dtype):
        with mock.patch.dict(os.environ, GLUON_MP_NATIVE="0"):
            return self.under_amp(dtype, hybrid=True, layout=False)

    def control(self, dtype):
        """Stock fp32 with nothing changed but a rounding of the weights and activations."""
        params = self.weights()
        originals = [p.data().copy() for p in params]
        for param in params:
            param.set_data(_rounded(param.data(), dtype))

        def round_output(block, inputs, output):
            if isinstance(block, nn.BatchNorm | nn.Conv2D | nn.Conv3D):
                with autograd.pause():
                    _rounded(output, dtype).copyto(output)

        hooks = []
        self.net.apply(lambda block: hooks.append(block.register_forward_hook(round_output)))
        x, draws = self.x, []
        for seed in range(3):  # which gates flip is a matter of chance
            dither = np.random.default_rng(seed).uniform(-1, 1, x.shape) * ROUNDING[dtype]
            self.x = x * (1 + nd.array(dither, x.context))
            draws.append(compare(self.gradient(), self.expected, RESOLUTION[dtype]))
        self.x = x
        errors = {name: max(draw.errors[name] for draw in draws) for name in self.expected}
        lengths = {name: min(draw.lengths[name] for draw in draws) for name in draws[0].lengths}
        for hook in hooks:
            hook.detach()
        for param, original in zip(params, originals, strict=True):
            param.set_data(original)
        return draws[0]._replace(errors=errors, lengths=lengths)


def _rounded(x, dtype):
    return gluon_mp.astype(gluon_mp.astype(x, dtype), "float32")


def _make_deterministic(block):
    if "use_global_stats" in getattr(block, "_kwargs", {}):
        block._kwargs["use_global_stats"] = True
    if isinstance(block, mx.gluon.SymbolBlock):
        data, symbol = block._cached_graph
        graph = json.loads(symbol.tojson())
        for node in (node for node in graph["nodes"] if node["op"] == "BatchNorm"):
            node.setdefault("attrs", {})["use_global_stats"] = "True"
        block._cached_graph = data, mx.sym.load_json(json.dumps(graph))
    if isinstance(block, mx.gluon.nn.Dropout):
        block._rate = 0


def _is_wild(y):
    saturated = y.size > 100 and y.min() < y.max() and np.isin(y, (y.min(), y.max())).mean() > 0.5
    return saturated or np.abs(y).mean() > 300


def _flatten(outputs):
    if isinstance(outputs, nd.NDArray):
        return [outputs]
    return [y for item in outputs if item is not None for y in _flatten(item)]


MODES = {"eager": (False, False), "hybridized": (True, False), "layout": (True, True)}


def row(name):
    # With its oneDNN kernels, stock fp32 fails on most video models, and on NASNet with AVX-512.
    fails_on_stock = len(FAMILIES[name][1]) == 5 or name.startswith("nasnet")
    if fails_on_stock and os.environ.get("MXNET_MKLDNN_ENABLED") != "0":  # MXNet reads this once
        env = {**os.environ, "MXNET_MKLDNN_ENABLED": "0", "MXNET_STORAGE_FALLBACK_LOG_VERBOSE": "0"}
        command = [sys.executable, "-m", "tests.families", name]
        return subprocess.check_output(command, env=env, text=True).splitlines()[-1]
    subject = Subject(name)
    cells = [f"`{name}`"]
    for dtype in ("bfloat16", "float16"):
        runs = [subject.under_amp(dtype, *mode) for mode in MODES.values()]
        worst_norm = max(abs(run.norm_ratio - 1) for run in runs)
        cells += [" / ".join(f"{run.cosine:.3f}" for run in runs), f"{worst_norm:.1%}"]
        control = subject.control(dtype)
        if faults := set().union(*(run.faults(control) for run in runs)):
            print(f"{name} in {dtype} has wrong gradients: {sorted(faults)}", file=sys.stderr)
        if all(run.is_close for run in runs):
            cells.append("")
        else:
            cells.append(f"{control.cosine:.3f} / {subject.portable(dtype).cosine:.3f}")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    columns = [
        f"{d} {c}" for d in ("bf16", "fp16") for c in ("cosine", "norm", "control / portable")
    ]
    print(f"| model | {' | '.join(columns)} |\n{'|---' * 7}|")
    for name in sys.argv[1:] or FAMILIES:
        print(row(name), flush=True)
