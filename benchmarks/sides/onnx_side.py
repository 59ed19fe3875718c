"""The ONNX Runtime and OpenVINO sides of steps.py. They serve the file that MXNet's side wrote."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sides.worker import serve
from sides.workloads import has_native_bf16

Predict = Callable[[], np.ndarray]


def with_onnx_runtime(model: Path, x: np.ndarray, threads: int) -> Predict:
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise its threads keep spinning after a call, during the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"data": x})[0]


def with_openvino(model: Path, x: np.ndarray, threads: int) -> Predict:
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if has_native_bf16() else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    core = importlib.import_module("openvino").Core()
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True)[0]


if __name__ == "__main__":
    side, folder = sys.argv[2], Path(sys.argv[3])
    load = with_openvino if side == "OpenVINO" else with_onnx_runtime
    threads = int(os.environ["OMP_NUM_THREADS"])
    predict = load(folder / "model.onnx", np.load(folder / "input.npy"), threads)
    np.save(folder / f"{side}.npy", predict())
    serve(predict)
