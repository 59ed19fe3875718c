"""Whole programs on MXNet's GPU code: its dispatch, dtype checks, fusion and launch sizes.

Most kernels compute nothing here, so these tests check which ones ran. tests/gpu has the numbers.
"""

import mxnet as mx
import pytest
from mxnet import autograd, gluon, nd

import gluon_mp
from gluon_mp import amp
from gluon_mp_examples.dcgan import train as dcgan
from gluon_mp_examples.detection import train as detection
from gluon_mp_examples.segmentation import train as segmentation
from tests.cuda_host.support import python
from tests.examples.dcgan import test_dcgan
from tests.examples.detection.test_detection import coco, save  # noqa: F401
from tests.examples.imagenet.test_imagenet import data, train  # noqa: F401
from tests.examples.segmentation import test_segmentation
from tests.examples.segmentation.test_segmentation import voc  # noqa: F401
from tests.examples.translation import test_translation
from tests.families import FAMILIES, build
from tests.gpu.test_gpu_training import OPTIMIZERS
from tests.support import exact, sequence

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ON_GPUS = "--amp --auto-layout --num-gpus"


def leaves(outputs):
    if isinstance(outputs, nd.NDArray):
        return [outputs]
    return [y for item in outputs if item is not None for y in leaves(item)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_in_training_and_inference(log, capfd, verdicts, family):
    def has_lost_fusion():
        return "Disabling fusion" in capfd.readouterr().err

    def after_guards_pass(*_):
        capfd.readouterr()  # that graph runs only once, so it does not need fusion
        return {}

    verdicts.side_effect = after_guards_pass
    amp.init("float16", layout_optimization=True)
    net, x = build(family), exact(FAMILIES[family][1]).as_in_context(mx.gpu())
    net.initialize(mx.init.Zero(), mx.gpu(), force_reinit=True)
    net.collect_params().reset_ctx(mx.gpu())
    net.hybridize()
    assert leaves(net(x))
    assert log.take().having("ConvolutionForward", "float16")
    is_unfused = has_lost_fusion()
    if family.startswith("faster_rcnn"):  # its heads take labels
        net = net.features
    net.hybridize()  # detectors trace another graph for training
    targets = []
    if family.startswith("yolo"):  # while recording, it computes its losses
        anchors = sum(3 * (x.shape[2] // stride) ** 2 for stride in (8, 16, 32))
        shapes = [(1, 4), *((anchors, size) for size in (1, 2, 2, 2, len(net.classes)))]
        targets = [nd.zeros((len(x), *shape), mx.gpu()) for shape in shapes]
    with autograd.record():
        outputs = net(x, *targets)
    autograd.backward([y for y in leaves(outputs) if y.dtype == x.dtype])
    assert log.take().having("ConvolutionBackwardData", "float16")
    # The guard ignores an error in its extra pass, and then gives no verdict.
    assert verdicts.call_count == 2
    if has_lost_fusion() or is_unfused:  # MXNet gives up on some graphs, with or without gluon_mp
        amp.reset()
        net.hybridize()
        net(x)
        assert has_lost_fusion()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_steps_at_every_level_on_two_devices(log, name):
    devices = [mx.gpu(0), mx.gpu(1)]
    for level in ("O0", "O1", "O2", "O3"):
        amp.init("float16", opt_level=level)
        net = sequence(gluon.nn.Dense(8, in_units=8), gluon.nn.Dense(2, in_units=8))
        net.initialize(ctx=devices)
        amp.prepare(net).hybridize()
        trainer = gluon_mp.Trainer(net.collect_params(), name)
        for _ in range(2):
            with autograd.record():
                losses = [net(nd.ones((4, 8), device)) for device in devices]
                with amp.scale_loss(losses, trainer) as scaled:
                    autograd.backward(scaled)
            log.take()
            trainer.step(8)
        calls = log.take().having(" kernel ")
        assert trainer.skipped_steps == 0 and calls.on(0) and calls.on(1), level
        amp.reset()


PROGRAM = """
import sys
import mxnet as mx
from mxnet import autograd, gluon, nd

devices = [mx.gpu(i) for i in range(int(sys.argv[1]))]
net = gluon.model_zoo.vision.resnet18_v1(classes=10)
net.initialize(mx.init.Xavier(), devices)
net.hybridize(static_alloc=True)
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9})
loss_of = gluon.loss.SoftmaxCrossEntropyLoss()
for _ in range(3):
    images = gluon.utils.split_and_load(nd.random.normal(shape=(8, 3, 32, 32)), devices)
    labels = gluon.utils.split_and_load(nd.arange(8), devices)
    with autograd.record():
        losses = [loss_of(net(x), y) for x, y in zip(images, labels)]
    for loss in losses:
        loss.backward()
    trainer.step(8)
nd.waitall()
"""


@pytest.mark.parametrize("count", [1, 2])
def test_an_unchanged_float32_program_trains_under_run(log, tmp_path, count):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = python("-m", "gluon_mp", "run", tmp_path / "program.py", count)
    assert done.returncode == 0 and "gluon-mp: in float16" in done.stderr, done.stderr
    calls = log.take()
    for gpu in range(count):
        assert len(calls.on(gpu).having("ConvolutionForward NHWC float16")) >= 3 * 20
        assert len(calls.on(gpu).having("ConvolutionBackwardData NHWC float16")) >= 3 * 19
    # One device updates the 62 tensors in two launches. With two, the kvstore launches for each.
    assert len(calls.having("MultiSGDKernel<float, true")) == 3 * (2 if count == 1 else 62)
    assert bool(calls.having("cudaMemcpyPeerAsync")) == (count == 2)


def assert_trained_in_float16(calls, update):
    assert calls.having("ConvolutionForward", "float16") and calls.having(" kernel ", update)


def test_the_classification_script(log, train):  # noqa: F811
    train(f"--num-epochs 1 --model cifar_resnet20_v1 --input-size 32 --opt-level O2 {ON_GPUS} 2")
    assert_trained_in_float16(log.take().on(1), "SGD")


def test_the_segmentation_script(log, voc):  # noqa: F811
    flags = f"{test_segmentation.TINY} --model psp {ON_GPUS} 1"
    segmentation.main(f"--data-dir VOC2012 --num-classes 3 --save-dir run {flags}".split())
    assert_trained_in_float16(log.take(), "SGD")


def test_the_gan_script(log, tmp_path, monkeypatch):
    monkeypatch.setattr(dcgan, "SYNTHETIC_PICTURES", 16)
    dcgan.main([*test_dcgan.SMALL, *f"--epochs 1 --save-dir {tmp_path}/run {ON_GPUS} 1".split()])
    assert_trained_in_float16(log.take(), "Adam")


def test_the_detection_script(log, coco, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    files = [save(coco, tmp_path).name, "."]
    flags = f"--short 48 --epochs 1 --save-dir run {ON_GPUS} 1".split()
    detection.main(["--train", *files, "--val", *files, *flags])
    assert_trained_in_float16(log.take(), "SGD")


def test_the_translation_script(log):
    test_translation.three_steps(100, *f"--opt-level O2 {ON_GPUS} 1".split())
    calls = log.take()
    assert calls.having("cublasGemmEx") and calls.having("SGD") and not calls.having("Hgemm")
