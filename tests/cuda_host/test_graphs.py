"""Which kernels MXNet launches for our graphs, by the stand-in's log."""

import mxnet as mx
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from gluon_mp import amp
from gluon_mp_examples.segmentation import segmenters
from gluon_mp_examples.segmentation.flags import parse_train_args
from tests.support import Model, sequence

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
INFINITY = float("inf")


def resnet_50(version=1):
    net = vision.get_resnet(version, 50)
    net.initialize(mx.init.Zero(), mx.gpu())
    return net


def resnet_50_v2():
    return resnet_50(version=2)


def fcn():
    flags = "--model fcn --backbone resnet50 --aux --crop-size 32 --base-size 32"
    return segmenters.build(parse_train_args(flags.split()), 21, [mx.gpu()])


def second_pass(log, net, training):
    for _ in range(2):
        log.take()
        with autograd.record() if training else autograd.pause():
            net(nd.ones((2, 3, 32, 32), mx.gpu()))
    return log.take()


@pytest.mark.parametrize(
    "build, count, last, transposed",
    [(resnet_50, 53, 53, 1), (resnet_50_v2, 53, 53, 1), (fcn, 59, 57, 3)],
)
def test_the_convolutions_are_channels_last(log, capfd, build, count, last, transposed):
    """FCN's other two convolutions produce its outputs, so they run in float32."""
    amp.init("float16", layout_optimization=True, guard=False)
    net = build()
    net.hybridize()
    for training in (True, False):
        calls = second_pass(log, net, training)
        convolutions = calls.having("ConvolutionForward")
        assert (len(convolutions), len(convolutions.having("NHWC float16"))) == (count, last)
        # In training, each weight that is not 1x1 is transposed too. Inference has them cached.
        weights = last - len(convolutions.having("NHWC float16 1x1")) if training else 0
        transposes = [line for line in calls if "transpose" in line.lower()]
        assert len(transposes) - weights == transposed
        # Version 2 normalizes its float32 input, and has 17 BatchNorms after no convolution.
        stocks, unfolded = (1, 17) if build is resnet_50_v2 else (0, 0)
        norms = calls.having("BatchNorm")
        ours = norms.having("TrainingEx" if training else "Inference NHWC")
        assert len(norms) - len(ours) == stocks and (training or len(ours) == unfolded)
    assert "Disabling fusion" not in capfd.readouterr().err


def test_inference_prepares_the_weights_once_for_each_change(log):
    amp.init("float16", layout_optimization=True, guard=False)
    net = sequence(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Conv2D(8, 3), nn.Dense(2))
    net.initialize(ctx=mx.gpu())
    net.hybridize()
    steady = second_pass(log, net, training=False)
    net[1].running_var.data()[:] = 2
    log.take()
    counts = []
    for _ in range(2):
        net(nd.ones((2, 3, 32, 32), mx.gpu()))
        counts.append(len(log.take()))
    assert counts[0] > counts[1] == len(steady)


def test_eager_models_that_share_a_graph_may_have_other_weights(log):
    amp.init("float16", layout_optimization=True, guard=False)
    for channels in (3, 8):
        net = sequence(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Conv2D(8, 3), nn.Dense(2))
        net.initialize(ctx=mx.gpu())
        for _ in range(2):  # the first call infers the weights' shapes, layer by layer
            log.take()
            with autograd.record():
                net(nd.ones((2, channels, 6, 6), mx.gpu())).wait_to_read()
        assert log.take().having("TrainingEx")


def test_gradients_in_inference_do_not_come_from_cudnn(log, hybrid):
    """Its backward pass always uses the batch's statistics. tests/gpu has the numbers."""
    amp.init("float16", layout_optimization=True, guard=False)
    layers = nn.BatchNorm(), nn.Conv2D(8, 1, activation="relu"), nn.BatchNorm(), nn.Dense(2)
    net = sequence(*layers)
    net.initialize(ctx=mx.gpu())
    net.hybridize(hybrid)
    with autograd.record(train_mode=False):
        y = net(nd.ones((2, 8, 4, 4), mx.gpu()))
    y.backward(train_mode=False)
    calls = log.take()
    assert calls.having(" kernel ", "BatchNormalizationBackward") and not calls.having("cudnnBatch")


def run_between_layers(log, function, hybrid=False):
    """Runs `function(hidden)` forward and backward, and returns the stand-in's log."""
    amp.init("float16", guard=False)
    first, last = nn.Conv2D(8, 1), nn.Conv2D(8, 1)
    net = Model(lambda F, x, first, last: last(function(first(x))), first, last)
    net.initialize(ctx=mx.gpu())
    net.hybridize(hybrid)
    with autograd.record():
        y = net(nd.ones((2, 8, 4, 4), mx.gpu()))
    y.backward()
    return log.take()


@pytest.mark.parametrize("value", [INFINITY, -INFINITY, float("nan"), 1e39])
@pytest.mark.parametrize(
    "function",
    [
        lambda s, value: nd.softmax(s + nd.ones_like(s) * value),
        lambda s, value: nd.relu(value - (s + value)) / value,
    ],
)
def test_a_constant_that_is_not_finite_compiles(log, function, value):
    assert run_between_layers(log, lambda s: function(s, value)).having("Forward", "float16")


def test_an_infinite_bound_compiles(log):
    calls = run_between_layers(log, lambda s: nd.clip(s, 0, INFINITY) * 2)
    assert calls.having("Forward", "float16")


def test_a_float32_division_is_not_fused_into_a_multiplication(log):
    calls = run_between_layers(log, lambda s: (s.exp() / 7).ceil(), hybrid=True)
    assert calls.having(" kernel ", "mshadow_op::true_divide")


@pytest.mark.parametrize("is_hybrid, is_numpy", [(False, False), (True, False), (True, True)])
def test_the_products_of_attention_sum_in_float32(log, is_hybrid, is_numpy):
    def attend(F, x, project, head):
        q = project(x)
        if is_numpy:
            q = q.as_np_ndarray()
            scores = F.np.matmul(q, F.np.swapaxes(q, 1, 2))
            return head(F.np.matmul(F.npx.softmax(scores), q).as_nd_ndarray())
        return head(F.batch_dot(F.softmax(F.batch_dot(q, q, transpose_b=True)), q))

    amp.init("float16", guard=False)
    net = Model(attend, nn.Dense(256, flatten=False), sequence(nn.Dense(8), nn.Dense(2)))
    net.initialize(ctx=mx.gpu())
    net.hybridize(is_hybrid)
    with autograd.record():
        y = net(nd.ones((4, 32, 256), mx.gpu()))
    y.backward()
    calls = log.take()
    assert calls.having("cublasGemmEx") and calls.having("Batched") and not calls.having("Hgemm")
