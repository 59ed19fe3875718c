"""The classification script's flags: GluonCV's, with their meanings, and the shared ones."""

import argparse
from collections.abc import Sequence

import common
from common import number, path
from common.images import IMAGENET_MEAN, IMAGENET_STD

_DEFAULTS = {"model": "resnet50_v1", "num_epochs": 3, "lr_mode": "step"}
_DEMO = {"model": "cifar_resnet20_v1", "num_epochs": 10, "lr_mode": "cosine", "augment": "shift"}


def epoch_list(text: str) -> list[int]:
    return [int(part) for part in text.replace(",", " ").split()]


def rgb(text: str) -> list[float]:
    red, green, blue = map(number(float, 0), text.replace(",", " ").split())
    return [red, green, blue]


# fmt: off
def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train or evaluate a GluonCV image classifier. With no data, it trains on "
        "scikit-learn's handwritten digits.", formatter_class=common.HelpFormatter)
    count, size, amount = number(int, 0), number(int, 1), number(float, 0)

    add = parser.add_argument_group("data").add_argument
    add("--data-dir", type=path, help="holds train/CLASS/... and val/CLASS/...")
    add("--use-rec", action="store_true", help="read train.rec and val.rec in --data-dir")
    for split in ("train", "val"):
        add(f"--rec-{split}", type=path, help="a RecordIO file; implies --use-rec")
        add(f"--rec-{split}-idx", type=path, help="its index (default: the .idx file beside it)")
    add("--data-backend", default="mxnet", help="only mxnet; DALI is not supported")
    add("--num-classes", type=size, help="saves a pass over RecordIO files to count them")
    add("--num-training-samples", type=size, help="train on at most this many, chosen at random")
    add("--input-size", type=number(int, 1, 8192), help="(default: 224; 32 for cifar_* models)")
    add("--augment", choices=("imagenet", "cifar", "shift", "none"),
        help="(default: imagenet; cifar for cifar_* models)")
    add("--crop-ratio", type=number(float, 0.05, 1),
        help="of the validation crop to the short side (default: 0.875 with --augment imagenet)")
    add("--rgb-mean", type=rgb, default=IMAGENET_MEAN, help="subtracted from pixels, as R,G,B")
    add("--rgb-std", type=rgb, default=IMAGENET_STD, help="divides pixels, as R,G,B")

    add = parser.add_argument_group("model").add_argument
    add("--model", type=str.lower, help="a name in GluonCV's model zoo (default: resnet50_v1)")
    add("--mode", choices=("hybrid", "symbolic", "imperative"), default="hybrid",
        help="the first two hybridize")
    add("--use-pretrained", action="store_true", help="download and start from GluonCV's weights")
    add("--last-gamma", action="store_true", help="start each block's last BatchNorm at zero")
    add("--use-gn", action="store_true", help="GroupNorm in place of BatchNorm")
    add("--use_se", "--use-se", action="store_true", help="squeeze-and-excitation in a ResNeXt")
    add("--batch-norm", action="store_true", help="BatchNorm in a VGG")

    add = parser.add_argument_group("optimization").add_argument
    add("--batch-size", type=size, default=32, help="on each device")
    add("--num-epochs", type=size, help="(default: 3)")
    add("--optimizer", type=str.lower, default="nag", help="any in gluon_mp.optimizer")
    add("--lr", type=amount, default=0.1, help="learning rate")
    add("--momentum", type=number(float, 0, 1), default=0.9, help="for optimizers that have one")
    add("--wd", type=amount, default=1e-4, help="weight decay")
    add("--no-wd", action="store_true", help="no weight decay on biases, betas and gammas")
    add("--lr-mode", choices=("step", "poly", "cosine", "linear", "constant"),
        help="(default: step)")
    add("--lr-decay", type=amount, default=0.1, help="the factor of each step")
    add("--lr-decay-epoch", type=epoch_list, default="40,60", help="the epochs of the steps")
    add("--lr-decay-period", type=count, default=0, help="if not 0, a step every so many epochs")
    add("--warmup-epochs", type=count, default=0, help="of a linear rise to --lr")
    add("--warmup-lr", type=amount, default=0.0, help="where that rise starts")
    add("--label-smoothing", action="store_true", help="spread 0.1 of each label over all classes")
    add("--mixup", action="store_true", help="blend pairs of images and their labels")
    add("--mixup-alpha", type=number(float, 1e-6), default=0.2, help="of its beta distribution")
    add("--mixup-off-epoch", type=count, default=0, help="last epochs without mixup")
    add("--teacher", type=str.lower, help="a model to distil from")
    add("--teacher-params", type=path, help="its weights (default: download ImageNet's)")
    add("--temperature", type=number(float, 1e-6), default=20.0, help="softens both models")
    add("--hard-weight", type=number(float, 0, 1), default=0.5, help="of the true labels' loss")

    common.add_run_flags(parser, save_dir="runs/imagenet")
    add = parser.add_argument_group("weights").add_argument
    add("--save-frequency", type=count, default=10, help="epochs between kept .params and .states")
    add("--resume-params", type=path, help="start from this .params file")
    add("--resume-states", type=path, help="start from this .states file")
    add("--resume-epoch", type=count, default=0, help="start at this epoch")
    add("--eval", action="store_true", help="only evaluate; write nothing")
    return parser
# fmt: on


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _parser()
    args = common.parse_args(parser, argv)
    if args.data_backend != "mxnet":
        parser.error(f"--data-backend {args.data_backend}: DALI is not supported; use mxnet")
    if args.eval and not (args.resume or args.resume_params or args.use_pretrained):
        parser.error("--eval needs weights: give --resume, --resume-params or --use-pretrained")
    if args.teacher_params and not args.teacher:
        parser.error("--teacher-params needs --teacher, the model that they belong to")
    if 0 in args.rgb_std:
        parser.error(f"--rgb-std {args.rgb_std} would divide by zero")
    args.use_rec = bool(args.use_rec or args.rec_train or args.rec_val)
    common.fill_defaults(args, _DEFAULTS if args.data_dir or args.use_rec else _DEMO)
    if args.model.startswith("cifar_"):
        common.fill_defaults(args, {"input_size": 32, "augment": "cifar"})
    common.fill_defaults(args, {"input_size": 224, "augment": "imagenet"})
    common.fill_defaults(args, {"crop_ratio": 0.875 if args.augment == "imagenet" else 1.0})
    if args.resume_epoch >= args.num_epochs:
        parser.error(f"--resume-epoch {args.resume_epoch} leaves no epoch; raise --num-epochs")
    return args
