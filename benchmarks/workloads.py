"""What the benchmarks train. This file imports no framework."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    #: A GluonCV model, or "transformer" or "mlp".
    model: str
    batch: int
    #: An image's side, or a sequence's length.
    size: int = 224
    hybridize: bool = True
    train: bool = True

    @property
    def is_segmentation(self) -> bool:
        return self.model.startswith(("fcn", "deeplab", "psp"))

    @property
    def input_shape(self) -> tuple[int, ...]:
        if self.model == "transformer":
            return (self.batch, self.size, WIDTH)
        return (
            (self.batch, self.size)
            if self.model == "mlp"
            else (self.batch, 3, self.size, self.size)
        )


WIDTH, HEADS, LAYERS = 512, 8, 6

WORKLOADS = {
    "ResNet-50": Workload("resnet50_v1", 16),
    "MobileNetV2": Workload("mobilenetv2_1.0", 16),
    "VGG-11": Workload("vgg11", 4),
    "FCN": Workload("fcn_resnet50_voc", 2, 240),
    "DeepLabV3": Workload("deeplab_resnet50_ade", 2, 240),
    "Transformer": Workload("transformer", 16, 128),
    "tiny MLP": Workload("mlp", 32, 64),
    "ResNet-18, eager": Workload("resnet18_v1", 8, hybridize=False),
    "ResNet-50 inference, 1": Workload("resnet50_v1", 1, train=False),
    "ResNet-50 inference, 16": Workload("resnet50_v1", 16, train=False),
}


def parse(name: str) -> Workload:
    """A workload by its name, or any GluonCV classifier as MODEL:BATCH:SIZE."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    model, *numbers = name.split(":")
    if len(numbers) != 2 or not all(number.isdigit() for number in numbers):
        raise SystemExit(f"{name!r} is not MODEL:BATCH:SIZE or one of: {'; '.join(WORKLOADS)}")
    return Workload(model, int(numbers[0]), int(numbers[1]))
