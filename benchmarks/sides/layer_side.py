"""One worker of random_layers.py: `layer_side.py fp32|ours|unguarded wall|cpu`.

A line of input that holds a draw builds that model and warms it up. An empty line times it.
"""

import gluon_mp  # isort: skip  (before MXNet, which needs its shim on Python 3.12)

import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

from gluon_mp._native import program
from sides.layer_draws import Draw

#: A turn runs steps until they have taken this many seconds, and reports the fastest.
TURN = 0.012
#: The seconds to wait before a turn, until the other side's OpenMP threads have stopped spinning.
SETTLE = 0.006
#: The guard checks a model's inputs in this many first calls, a cost that is paid only once.
GUARD_CHECKS = 16
NOISE = np.random.default_rng(0).standard_normal(1 << 16, np.float32)


def noise(shape: Any) -> nd.NDArray:
    # `nd.array` would copy on this thread with an OpenMP team of its own, which slows later steps.
    size = int(np.prod(shape))
    return nd.tile(nd.array(NOISE), size // len(NOISE) + 1)[:size].reshape(shape).copy()


def timed_step(draw: Draw, clock: Callable[[], float], warm_ups: int) -> Callable[[], float]:
    """Builds the model. Returns a function that runs one step and returns its seconds."""
    net = gluon.nn.HybridSequential()
    for name, arguments in draw.layers:
        net.add(getattr(gluon.nn if hasattr(gluon.nn, name) else gluon.rnn, name)(**arguments))
    net.initialize(mx.init.Xavier())
    net.hybridize(draw.hybridize, static_alloc=True, static_shape=True)
    x = noise(draw.input_shape)
    if draw.input_gradient:
        x.attach_grad()
    with autograd.record() if draw.train else contextlib.nullcontext():
        dy = noise(net(x).shape)
        for _ in range(warm_ups):
            net(x)
    weights = [p.data() for p in net.collect_params().values() if p.grad_req != "null"]

    def step() -> float:
        # An optimizer would write each weight, so nothing that was cast or packed may be reused.
        for weight in weights if draw.train else ():
            weight *= 1
        nd.waitall()
        start = clock()
        with autograd.record() if draw.train else contextlib.nullcontext():
            y = net(x)
        if draw.train:
            y.backward(dy)
        nd.waitall()
        return clock() - start

    return step


def native_layers(step: Callable[[], float]) -> str:
    """Runs a step, and lists the milliseconds that the core's layers took in it."""
    with program.timed_layers() as timings:
        step()
    runs = [run for runs in timings.values() for run in runs]
    return ", ".join(f"{r.op} {r.kernel} {r.direction} {r.seconds * 1e3:.2f}" for r in runs)


def main() -> None:
    is_ours, is_guarded = sys.argv[1] != "fp32", sys.argv[1] == "ours"
    clock = time.process_time if sys.argv[2] == "cpu" else time.perf_counter
    if is_ours:
        options: dict[str, Any] = {} if is_guarded else {"guard": False}
        gluon_mp.amp.init("bfloat16", layout_optimization=True, **options)
    print("@{}", flush=True)
    for line in sys.stdin:
        answer: dict[str, Any]
        if line.strip():
            step = timed_step(Draw(**json.loads(line)), clock, GUARD_CHECKS * is_guarded)
            step()
            answer = {"profile": native_layers(step) if is_ours else step()}
        else:
            time.sleep(SETTLE)
            times = [step(), step()]
            while sum(times) < TURN:
                times.append(step())
            answer = {"seconds": min(times)}
        print("@" + json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
