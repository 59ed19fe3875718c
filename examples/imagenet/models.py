"""Builds the student and the teacher from GluonCV's model zoo."""

import argparse
import difflib
import math
import re
from typing import Any

import mxnet as mx
from gluoncv import model_zoo

import common
from common import InputError

_IMAGENET_CLASSES = 1000
_PRUNED = re.compile(r"resnet\d+_v1._0\.\d+")
# Known by name, because building such a model would download its backbone.
_NOT_A_CLASSIFIER = re.compile(
    "pose|int8|custom|_s$|_(voc|coco|ade|citys|mhp|kinetics|ucf|hmdb|sthsth|kitti|otb)"
)


class GroupNorm(mx.gluon.HybridBlock):
    """GluonCV's GroupNorm, with the same parameters, in a form that can be hybridized."""

    def __init__(self, in_channels: int = 0, gamma_initializer: str = "ones", **_: Any) -> None:
        super().__init__()
        options = {"shape": (in_channels,), "allow_deferred_init": True}
        self.gamma = self.params.get("gamma", init=gamma_initializer, **options)
        self.beta = self.params.get("beta", init="zeros", **options)

    def infer_shape(self, x: mx.nd.NDArray) -> None:
        self.gamma.shape = self.beta.shape = (x.shape[1],)

    def hybrid_forward(self, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
        groups = math.gcd(32, self.gamma.shape[0])
        # MXNet's operator scales each group, where the layer must scale each channel.
        some = F.slice_axis(gamma, axis=0, begin=0, end=groups)
        one, zero = F.ones_like(some), F.zeros_like(some)
        x = F.GroupNorm(x, one, zero, num_groups=groups)
        x = F.broadcast_mul(x, gamma.reshape((1, -1, 1, 1)))
        return F.broadcast_add(x, beta.reshape((1, -1, 1, 1)))


def heads(outputs: Any) -> list[mx.nd.NDArray]:
    """A model's logits, then those of any auxiliary classifiers (GoogLeNet, NASNet)."""
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def student(args: argparse.Namespace, classes: int, devices: list[mx.Context]) -> mx.gluon.Block:
    name = args.model
    options: dict[str, Any] = {}
    if args.use_se and not name.startswith("se_"):
        name = f"se_{name}"
    if args.batch_norm:
        options["batch_norm"] = True
    if args.last_gamma:
        options["last_gamma"] = True
    if args.use_gn:
        options["norm_layer"] = GroupNorm
    net = _build(name, classes, args.input_size, devices, options)
    if args.resume_params:
        common.load_weights(net, args.resume_params, devices)
    elif args.use_pretrained and not args.resume:
        source = model_zoo.get_model(name, pretrained=True, **options).collect_params()
        for ours, theirs in zip(net.collect_params().values(), source.values(), strict=True):
            if ours.shape == theirs.shape:  # a classifier for other classes starts afresh
                ours.set_data(theirs.data())
    return net


def teacher(args: argparse.Namespace, classes: int, devices: list[mx.Context]) -> mx.gluon.Block:
    if not args.teacher_params and classes != _IMAGENET_CLASSES:
        raise InputError(
            f"GluonCV's {args.teacher} knows ImageNet's classes, not these {classes}; "
            "train it on this data and give its file as --teacher-params"
        )
    options = {} if args.teacher_params else {"pretrained": True, "ctx": devices}
    net = _build(args.teacher, classes, args.input_size, devices, options)
    if args.teacher_params:
        common.load_weights(net, args.teacher_params, devices)
    return net


def _build(
    name: str, classes: int, size: int, devices: list[mx.Context], options: dict[str, Any]
) -> mx.gluon.Block:
    """An initialised model that has run once, so that every shape is known and checked."""
    if name not in model_zoo.get_model_list():
        near = difflib.get_close_matches(name, list(model_zoo.get_model_list())) or ["resnet50_v1"]
        raise InputError(f"GluonCV has no model {name!r}; try {' or '.join(near)}")
    if _NOT_A_CLASSIFIER.search(name):
        raise InputError(f"{name} is not an image classifier; try resnet50_v1")
    options = {"pretrained": False, **options}
    options["num_classes" if name.startswith("hrnet") else "classes"] = classes
    if name.endswith("_gn") and not options["pretrained"]:
        name, options["norm_layer"] = name.removesuffix("_gn"), GroupNorm
    try:
        net = model_zoo.get_model(name, **options)
    except TypeError as error:
        raise InputError(
            f"{name} does not take these options ({error}); check --last-gamma, --use-gn "
            "and --batch-norm"
        ) from error
    if not options["pretrained"]:
        if _PRUNED.fullmatch(name):  # pruning resets the classifier to ImageNet's size
            with net.name_scope():
                net.fc = mx.gluon.nn.Dense(classes)
        net.initialize(mx.init.MSRAPrelu(), ctx=devices)
    try:
        heads(net(mx.nd.zeros((1, 3, size, size), devices[0])))[0].wait_to_read()
    except (mx.MXNetError, ValueError) as error:
        raise InputError(
            f"{name} cannot take images of {size} px ({str(error).strip().splitlines()[-1]}); "
            "raise --input-size"
        ) from error
    return net
