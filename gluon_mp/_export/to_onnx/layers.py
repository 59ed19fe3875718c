"""Translations of layers. Each docstring says what stock's translation gets wrong or lacks."""

import numpy as np

from .builder import Builder, UnsupportedSetting, translates

_CHANNELS_FIRST = ("NCHW", "NCW", "NCDHW")


@translates("Convolution")
def _convolution(n: Builder) -> list[str]:
    """Stock's refuses one dimension, and miscounts the inputs unless `no_bias` is spelled True."""
    n.require("layout", *_CHANNELS_FIRST)
    return n.as_stock(layout="NCHW", no_bias=str(len(n.inputs) == 2))


@translates("Deconvolution")
def _deconvolution(n: Builder) -> list[str]:
    """Stock's takes the wrong default for `no_bias`, and refuses an unset `target_shape`."""
    n.require("layout", *_CHANNELS_FIRST)
    n.require("target_shape", None, (0, 0))  # stock's oneDNN kernel cannot run it, to compare with
    return n.as_stock(layout="NCHW", target_shape="", no_bias=str(len(n.inputs) == 2))


@translates("FullyConnected")
def _fully_connected(n: Builder) -> str:
    """Stock's does not flatten by default, as the operator does."""
    data, weight, *bias = n.inputs
    if n.get("flatten", True):
        return n.make("Gemm", n.make("Flatten", data), weight, *bias, transB=1)
    product = n.make("MatMul", data, n.make("Transpose", weight))
    return n.make("Add", product, *bias) if bias else product


@translates("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm")
def _batch_norm(n: Builder) -> str:
    """Stock's ignores `fix_gamma`, which is on by default, and takes only axis 1."""
    n.require("output_mean_var", False)
    (data, gamma, *rest), rank = n.inputs, len(n.shape)
    if n.get("fix_gamma", True):
        gamma = n.constant(np.ones(n.operands[1].shape))
    order, axis = list(range(rank)), n.get("axis", 1) % rank
    order[1], order[axis] = axis, 1

    def swapped(x: str) -> str:
        return x if axis == 1 else n.make("Transpose", x, perm=order)

    epsilon = float(n.get("eps", 1e-3))
    return swapped(n.make("BatchNormalization", swapped(data), gamma, *rest, epsilon=epsilon))


@translates("GroupNorm")
def _group_norm(n: Builder) -> str:
    """Stock has none. MXNet's gamma and beta have one value for each group."""
    n.require("output_mean_var", False)
    groups, epsilon = n.reshape(n.inputs[0], [0, n.get("num_groups", 1), -1]), n.get("eps", 1e-5)
    return n.as_result(
        n.make("InstanceNormalization", groups, *n.inputs[1:], epsilon=float(epsilon))
    )


@translates("L2Normalization")
def _l2_normalization(n: Builder) -> str:
    """Stock's has only the mode "channel", and drops `eps`."""
    axes = list(range(len(n.shape)))
    modes = {"instance": axes[1:], "channel": [1], "spatial": axes[2:]}
    squares = n.make("ReduceSumSquare", *n.inputs, axes=modes[n.require("mode", *modes)])
    length = n.make("Sqrt", n.make("Add", squares, n.constant(n.get("eps", 1e-10))))
    return n.make("Div", *n.inputs, length)


@translates("LeakyReLU")
def _leaky_relu(n: Builder) -> str | list[str]:
    """Stock's applies PReLU's slopes along the last axis, where MXNet uses the channels."""
    if n.require("act_type", "leaky", "elu", "selu", "gelu", "prelu") != "prelu":
        return n.as_stock()
    data, slopes = n.inputs
    if len(n.operands[1].shape) == 1:
        slopes = n.reshape(slopes, [-1, *[1] * (len(n.shape) - 2)])
    return n.make("PRelu", data, slopes)


@translates("Pooling", "Pooling_v1")
def _pooling(n: Builder) -> str:
    """Stock's uses `ceil_mode` for "full", which gives other sizes and averages at the far edge."""
    n.require("layout", *_CHANNELS_FIRST)
    op = {"max": "MaxPool", "avg": "AveragePool"}[n.require("pool_type", "max", "avg")]
    if n.get("global_pool"):
        return n.make(f"Global{op}", *n.inputs)
    n.require("pooling_convention", "valid", "full")
    data, rank = n.inputs[0], len(n.shape) - 2
    kernel, stride = n.sizes("kernel", 1, rank), n.sizes("stride", 1, rank)
    pad = np.array(n.sizes("pad", 0, rank))
    covered = (np.array(n.shape[2:]) - 1) * stride + kernel
    overhang = np.maximum(covered - n.operands[0].shape[2:] - 2 * pad, 0)
    # An average counts the padding but never the overhang, so write the padding out as zeros.
    if op == "AveragePool" and n.get("count_include_pad", True) and pad.any():
        data, pad = n.make("Pad", data, n.integers([0, 0, *pad] * 2)), 0 * pad
    if (pad + overhang >= kernel).any():
        raise UnsupportedSetting("a window that lies wholly outside the image")
    pads = [*pad.tolist(), *(pad + overhang).tolist()]
    return n.make(op, data, kernel_shape=kernel, strides=stride, pads=pads)


@translates("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pooling(n: Builder) -> str:
    """Stock's has only the size 1. ONNX has no windows of varying size, so we use two matmuls."""
    if n.shape[2:] == (1, 1):
        return n.make("GlobalAveragePool", *n.inputs)

    def means(size: int, count: int) -> np.ndarray:
        window, pixel = np.arange(count)[:, None], np.arange(size)
        inside = (pixel >= window * size // count) & (pixel * count < (window + 1) * size)
        return inside / inside.sum(1, keepdims=True)

    rows, columns = map(means, n.operands[0].shape[2:], n.shape[2:])
    return n.make("MatMul", n.constant(rows), n.make("MatMul", *n.inputs, n.constant(columns.T)))


@translates("_contrib_BilinearResize2D")
def _bilinear_resize(n: Builder) -> str:
    """Stock's ignores `align_corners=False`, and has only the mode "size"."""
    corners = "align_corners" if n.get("align_corners", True) else "half_pixel"
    inputs = n.inputs[0], "", "", n.result_shape()
    return n.make("Resize", *inputs, mode="linear", coordinate_transformation_mode=corners)


@translates("UpSampling")
def _upsampling(n: Builder) -> str | list[str]:
    """Stock's lacks the bilinear form, which is a deconvolution with one group a channel."""
    if n.get("sample_type") == "nearest":
        n.require("num_args", 1)
        return n.as_stock()
    scale = n.get("scale")
    return n.make(
        "ConvTranspose", *n.inputs, strides=[scale] * 2, pads=[scale // 2] * 4, group=n.shape[1]
    )


@translates("SoftmaxActivation")
def _softmax_activation(n: Builder) -> str:
    """Stock has none."""
    return n.make("Softmax", *n.inputs, axis=1 if n.get("mode") == "channel" else -1)


@translates("LRN")
def _local_response_norm(n: Builder) -> list[str]:
    """Stock's takes 1 as the default of `knorm`, where the operator takes 2."""
    return n.as_stock(knorm=str(n.get("knorm", 2)))


@translates("_image_to_tensor")
def _to_tensor(n: Builder) -> str:
    """Stock has none. It is Gluon's `transforms.ToTensor`."""
    order = [2, 0, 1] if len(n.shape) == 3 else [0, 3, 1, 2]
    planes = n.make("Transpose", n.cast(n.inputs[0], np.float32), perm=order)
    return n.make("Div", planes, n.constant(255))


@translates("_image_normalize")
def _normalize(n: Builder) -> str:
    """Stock has none. It is Gluon's `transforms.Normalize`."""
    mean, std = (np.reshape(n.get(*key), (-1, 1, 1)) for key in (("mean", 0), ("std", 1)))
    return n.make("Div", n.make("Sub", *n.inputs, n.constant(mean)), n.constant(std))
