"""The serving steps of steps.py, for MXNet: plain, fused by oneDNN, in stock's AMP, and in int8."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon, nd

from sides.workloads import Workload

_CALIBRATION_IMAGES = 4


def serving_step(
    work: Workload, net: gluon.HybridBlock, side: str, folder: Path
) -> Callable[[], None]:
    """Returns a step, after saving its result in `folder`. All sides have one model and input."""
    x = nd.array(np.random.default_rng(0).standard_normal(work.input_shape, np.float32))
    if side in ("stock fused", "stock AMP", "stock int8"):
        net(x[:1])  # finishes the initialisation
    if side == "stock fused":
        write_onnx(net, x, folder)  # here, since the plain side's peak memory is the reference
        net.optimize_for(x, backend="MKLDNN", static_alloc=True, static_shape=True)
    elif side in ("stock AMP", "stock int8"):
        net = in_int8(net, x) if side == "stock int8" else in_stock_amp(net)
        net.hybridize(static_alloc=True, static_shape=True)
    np.save(folder / f"{side}.npy", net(x).astype("float32").asnumpy())
    return lambda: net(x).wait_to_read()


def in_stock_amp(net: gluon.HybridBlock) -> gluon.HybridBlock:
    stock_amp = importlib.import_module("mxnet.contrib.amp")
    return stock_amp.convert_hybrid_block(net, "bfloat16", ctx=mx.cpu(), cast_optional_params=True)


def in_int8(net: gluon.HybridBlock, x: nd.NDArray) -> gluon.HybridBlock:
    """Stock's quantization, calibrated by the range of each layer on other random images."""
    from gluon_mp._export.stock_model import as_block

    model = stock_model(net, x)
    states = set(model.symbol.list_auxiliary_states())
    images = nd.random.normal(shape=(_CALIBRATION_IMAGES, *x.shape[1:]))
    symbol, weights, statistics = mx.contrib.quantization.quantize_model_mkldnn(
        model.symbol,
        {name: value for name, value in model.params.items() if name not in states},
        {name: model.params[name] for name in states},
        label_names=(),
        calib_mode="naive",
        calib_data=mx.io.NDArrayIter(images, batch_size=len(images)),
        num_calib_examples=len(images),
        quantized_dtype="auto",
    )
    return as_block(symbol, ["data"], weights | statistics)


def stock_model(net: gluon.HybridBlock, x: nd.NDArray) -> Any:
    from gluon_mp._export.stock_model import StockModel  # here, since `--baseline` may lack it

    params = {name: param.data() for name, param in net.collect_params().items()}
    return StockModel(net(mx.sym.var("data")), params, {"data": x.asnumpy()})


def write_onnx(net: gluon.HybridBlock, x: nd.NDArray, folder: Path) -> None:
    from gluon_mp._export import to_onnx

    proto = to_onnx.translate(stock_model(net, x), {}, ["logits"]).proto
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    np.save(folder / "input.npy", x.asnumpy())
