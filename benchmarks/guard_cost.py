"""Measures what the guard costs, in steps, where that is most: when serving at batch 1.

A model's first calls are timed in a new process, with the guard and without it in turn. Each call's
time is the best of the rounds, because a first call's time varies by more than the guard's cost.

    python benchmarks/guard_cost.py
    python benchmarks/guard_cost.py ssd_512_resnet50_v1_voc:512 resnet18_v1:224:eager
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

#: A GluonCV model or "lstm", an image's side or a sequence's length, and how the model is called.
MODELS = (
    "resnet50_v1:224",
    "resnet50_v1:224:eager",
    "resnet50_v1:224:module",
    "mobilenetv2_1.0:224",
    "lstm:35",
    "center_net_resnet18_v1b_voc:512",
    "ssd_512_mobilenet1.0_voc:512",
    "yolo3_mobilenet1.0_voc:416",
)
#: The first calls compile, analyse and allocate. In the later ones, the guard samples the inputs.
FIRST, LATER = 2, 16


def served(spec: str, guard: bool) -> Callable[[], Any]:
    """Builds a model, and returns a function that serves one request."""
    import gluon_mp

    # isort: split
    import mxnet as mx
    from gluoncv import model_zoo

    name, size, mode = [*spec.split(":"), "hybridized"][:3]
    shape = (int(size), 1, 512) if name == "lstm" else (1, 3, int(size), int(size))
    if name == "lstm":
        net = mx.gluon.rnn.LSTM(512, 2)
    else:
        has_backbone = name.endswith(("voc", "coco", "ade", "citys"))
        net = model_zoo.get_model(name, **{"pretrained_base": False} if has_backbone else {})
    mx.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that some parameters have their values already
        net.collect_params(".*weight").initialize(mx.init.Xavier())
        net.collect_params(".*(gamma|_var)").initialize(mx.init.One())
        net.initialize(mx.init.Zero())
    x = mx.nd.random.normal(shape=shape)
    net(x)
    mx.nd.waitall()
    gluon_mp.amp.init("bfloat16", layout_optimization=True, guard=guard)
    if mode != "module":
        net.hybridize(mode == "hybridized", static_alloc=True, static_shape=True)
        return lambda: (net(x), mx.nd.waitall())
    module = mx.mod.Module(net(mx.sym.var("data")), label_names=None)
    module.bind([("data", shape)], for_training=False)
    values = {key: each.data() for key, each in net.collect_params().items()}
    module.set_params(values, values, allow_extra=True)
    return lambda: (module.forward(mx.io.DataBatch([x])), module.get_outputs(), mx.nd.waitall())


def time_calls(spec: str, guard: bool) -> list[float]:
    request, seconds = served(spec, guard), []
    for _ in range(FIRST + LATER):
        start = time.perf_counter()
        request()
        seconds.append(time.perf_counter() - start)
    return seconds


def in_new_process(spec: str, guard: bool) -> list[float]:
    command = [sys.executable, __file__, spec, "--side", str(int(guard))]
    env = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), **os.environ}
    output = subprocess.run(command, capture_output=True, text=True, check=True, env=env).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--side", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side is not None:
        print(json.dumps(time_calls(options.models[0], bool(options.side))))
        return
    print("| model | ms a step | ms added at first | ms added later | in steps |")
    print("|---" * 5 + "|")
    for spec in options.models:
        runs = [in_new_process(spec, on) for _ in range(options.rounds) for on in (True, False)]
        guarded, plain = (np.min(runs[i::2], axis=0) * 1e3 for i in (0, 1))
        first = (guarded - plain)[:FIRST].sum()
        later, step = np.median((guarded - plain)[FIRST:]) * LATER, np.median(plain[FIRST:])
        cost = f"{first:.0f} | {later:.0f} | {(first + later) / step:.1f}"
        print(f"| {spec} | {step:.1f} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
