"""What the benchmarks train. This file imports no framework."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    #: A GluonCV model, "transformer", "mlp", or one of `SEQUENCE_MODELS` or `NARROW_MODELS`.
    model: str
    batch: int
    #: An image's side, or a sequence's length.
    size: int = 224
    hybridize: bool = True
    train: bool = True
    #: The number of encoder layers, for a Transformer or BERT.
    layers: int = 6
    #: The API that runs the steps, if it is not Gluon: "module", "converted" or "gluonts".
    program: str = ""
    #: Whether each image has a size that the model has not seen.
    varies: bool = False
    #: Whether gluon_mp's side uses `recompute`.
    recomputes: bool = False

    @property
    def library(self) -> str | None:
        """The module that the model comes from, if it is not MXNet's or written here."""
        if self.program == "gluonts":
            return "gluonts.mx"
        if self.model in ("bert", "standard_rnn"):
            return "gluonnlp"
        is_own = self.model in ("transformer", "mlp", "buckets", *SEQUENCE_MODELS, *NARROW_MODELS)
        return None if is_own else "gluoncv.model_zoo"

    @property
    def has_torch_twin(self) -> bool:
        lacks = self.model in ("buckets", *SEQUENCE_MODELS) and self.model not in ("lstm", "gru")
        is_special = self.varies or self.recomputes or self.program == "gluonts"
        return not (lacks or is_special or self.model in NARROW_MODELS)

    @property
    def serves(self) -> bool:
        return not (self.train or self.program)

    @property
    def is_segmentation(self) -> bool:
        return self.model.startswith(("fcn", "deeplab", "psp"))

    @property
    def input_shape(self) -> tuple[int, ...]:
        if self.model == "transformer":
            return (self.batch, self.size, WIDTH)
        if self.model in ("mlp", "sentence_cnn"):
            return (self.batch, self.size)
        return (self.batch, 1 if self.model == "lenet" else 3, self.size, self.size)


WIDTH, HEADS, WORDS = 512, 8, 10000
SEQUENCE_MODELS = ("lstm", "gru", "bert", "standard_rnn", "sparse_embedding", "unrolled_cell")
NARROW_MODELS = ("sentence_cnn", "lenet")


def _forecast(estimator: str, train: bool) -> Workload:
    return Workload(f"{estimator}Estimator", 32, 24, train=train, program="gluonts")


#: The workloads of each table in the manual, in the order in which they are measured.
GROUPS = {
    "serving": {
        "ResNet-50 inference, 1": Workload("resnet50_v1", 1, train=False),
        "ResNet-50 inference, 16": Workload("resnet50_v1", 16, train=False),
    },
    "training": {
        "ResNet-50": Workload("resnet50_v1", 16),
        "MobileNetV2": Workload("mobilenetv2_1.0", 16),
        "VGG-11": Workload("vgg11", 4),
        "FCN": Workload("fcn_resnet50_voc", 2, 240),
        "ResNet-18, eager": Workload("resnet18_v1", 8, hybridize=False),
        "ResNet-50, recompute": Workload("resnet50_v1", 16, recomputes=True),
    },
    "small": {
        "sentence CNN": Workload("sentence_cnn", 50, 56),
        "LeNet": Workload("lenet", 256, 28),
        "LeNet, eager": Workload("lenet", 256, 28, hybridize=False),
        "MLP of 512": Workload("mlp", 32, 512),
        "tiny MLP": Workload("mlp", 32, 64),
        "tiny MLP, eager": Workload("mlp", 32, 64, hybridize=False),
    },
    "sequences": {
        "LSTM": Workload("lstm", 32, 35),
        "GRU": Workload("gru", 32, 100),
        "Transformer": Workload("transformer", 16, 128),
        "long Transformer": Workload("transformer", 2, 1024, layers=2),
        "BERT": Workload("bert", 8, 128, layers=4),
        "sparse Embedding": Workload("sparse_embedding", 256, 20),
        "unrolled cell": Workload("unrolled_cell", 32, 30),
    },
    "programs": {
        "ResNet-18, Module": Workload("resnet18_v1", 8, program="module"),
        "BucketingModule": Workload("buckets", 32, 20, program="module"),
        "DeepAR training": _forecast("DeepAR", train=True),
        "DeepAR prediction": _forecast("DeepAR", train=False),
        "TFT prediction": _forecast("TemporalFusionTransformer", train=False),
    },
}
#: Those, and the workloads that run only when they are named.
WORKLOADS = {name: work for group in GROUPS.values() for name, work in group.items()} | {
    "DeepLabV3": Workload("deeplab_resnet50_ade", 2, 240),
    "FCN, new sizes": Workload("fcn_resnet50_voc", 1, 240, varies=True),
    "long BERT": Workload("bert", 2, 512, layers=4),
    "StandardRNN": Workload("standard_rnn", 32, 35),
    "ResNet-18, converted Module": Workload("resnet18_v1", 8, train=False, program="converted"),
    "N-BEATS training": _forecast("NBEATS", train=True),
}


def processor() -> str:
    return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]


def has_native_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()


def parse(name: str) -> Workload:
    """A workload by its name, or any GluonCV classifier as MODEL:BATCH:SIZE."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    model, *numbers = name.split(":")
    if len(numbers) != 2 or not all(number.isdigit() for number in numbers):
        raise SystemExit(f"{name!r} is not MODEL:BATCH:SIZE or one of: {'; '.join(WORKLOADS)}")
    return Workload(model, int(numbers[0]), int(numbers[1]))
