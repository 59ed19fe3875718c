"""`amp.explain`: reports how each layer ran, how long a step takes, and what slows it down."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mxnet as mx
from mxnet import nd
from mxnet.gluon import Block

from .._arrays.nesting import arrays_in, map_leaves
from .._compiler.backends import GPU
from .._compiler.symbol_io import symbols
from .._dtypes import FLOAT16, FLOAT32
from .._mxnet.arrays import invoke, is_on_cpu
from .._mxnet.gluon import blocks
from .._mxnet.gluon.sync_norms import require_one_device
from .._native import loader, machine
from .._native.cores import share_of_cores
from .._policy.levels import Policy
from .._runtime import install, scope
from .._runtime.launch.guard import weight_status
from .._warnings import few
from .gpu_plan import plan_for_gpu
from .memory import Memory, measure_memory
from .profile import LayerReport, Profiler, describe
from .sandbox import forward, in_float32, policy_for, step_seconds, under

#: If a step takes under `_QUICK_STEP` seconds, it is also timed on a batch `_BATCH_FACTOR` times as
#: large, to see whether the batch is too small.
_QUICK_STEP, _BATCH_FACTOR = 0.25, 8


@dataclass(repr=False)
class Explanation:
    """The result of `amp.explain`. Printing it shows the full report."""

    layers: list[LayerReport]
    #: The seconds that one step takes, under the keys "float32", "mixed" and "pure 16-bit".
    #: The first is NaN if stock's kernels fail on the model.
    step_seconds: dict[str, float]
    #: The conclusions as sentences: the speed-up, and each thing that limits it.
    verdict: list[str]
    #: The memory of a training step. None for inference, and for `device="gpu"`.
    memory: Memory | None = None
    #: With `device="gpu"`, the graph that a GPU would run, in stock operators.
    symbol: mx.sym.Symbol | None = field(default=None, kw_only=True)
    training: bool = field(default=True, kw_only=True)
    #: The time of the backward pass in which the layers were timed, or 0 if there was none.
    backward_seconds: float = field(default=0.0, kw_only=True)

    def __repr__(self) -> str:
        total = sum(layer.seconds for layer in self.layers) or 1
        rows = [["layer", "operator", "dtype", "layout", "lowering", "forward time"]]
        for x in self.layers:
            rows.append([x.name, x.op, x.dtype, x.layout, x.lowering, f"{x.seconds / total:.1%}"])
        if not self.step_seconds:
            rows = [row[:-1] for row in rows]
        elif self.backward_seconds:
            rows[0].append("backward time")
            for row, seconds in zip(
                rows[1:], (x.backward_seconds for x in self.layers), strict=True
            ):
                row.append("-" if seconds is None else f"{seconds / self.backward_seconds:.1%}")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        moves = [f"  a {x.op}, for {x.cause}" for x in self.layers if x.cause]
        lines += ["", "Casts and transposes left:", *(moves or ["  none"]), ""]
        reasons = defaultdict(list)
        for x in self.layers:
            reasons[x.reason].append(x.name)
        wide = [f"  {', '.join(names)}: {why}" for why, names in reasons.items() if why]
        lines += ["In float32, and why:", *(wide or ["  nothing"]), ""]
        chosen = [
            f"  {x.name}, {key}: {why}" for x in self.layers for key, why in x.choices.items()
        ]
        lines += ["Kernels chosen by the cost model:", *chosen, ""] if chosen else []
        if self.step_seconds:
            lines.append("A forward and backward pass:" if self.training else "A forward pass:")
            for name, seconds in self.step_seconds.items():
                ratio = self.step_seconds[FLOAT32] / seconds
                lines.append(f"  {name:<12}{seconds * 1e3:10.2f} ms  {ratio:.2f}x")
            lines.append("")
        if self.memory is not None:
            lines += [repr(self.memory), ""]
        return "\n".join([*lines, "Verdict:", *(f"- {line}" for line in self.verdict)])


def explain(
    net: Block, *inputs: Any, device: str | mx.Context | None = None, training: bool = True
) -> Explanation:
    """Profiles a model, and reports each layer's dtype, layout, kernel and time.

    The report also says why each float32 layer is float32, and compares the step's time with
    float32's. The passes run on copies of the parameters. They use the settings of `amp.init`, or
    without it bfloat16 on a CPU and float16 on a GPU.

    Args:
        net: An initialised Block, hybridized or not.
        *inputs: The arguments to call `net` with.
        device: "gpu" shows how a GPU would run the model, without needing one. Nothing runs then,
            so there are no times. By default the model runs on the inputs' device.
        training: If False, explains inference instead of a training step.

    Returns:
        A report to print. Its parts are `layers`, `step_seconds`, `memory` and `verdict`, and for
        `device="gpu"` also `symbol`, the graph in stock operators.

    Example:
        print(amp.explain(net, images))
        print(amp.explain(net, images, device="gpu"))
    """
    policy, is_off = policy_for("amp.explain", net, inputs), not scope.casting_policy()
    on_cpu = is_on_cpu(arrays_in(inputs)[0])
    kind = device.device_type if isinstance(device, mx.Context) else str(device).strip().lower()
    if kind == "gpu":
        policy = replace(policy, dtype=FLOAT16) if is_off else policy
        planned, lowered, notes = plan_for_gpu(net, inputs, policy, training)
        notes += _policy_causes(net, policy)
        layers = list(describe(planned, GPU).values())
        return Explanation(layers, {}, notes, symbol=symbols.write(lowered), training=training)
    if device is not None and not (kind == "cpu" and on_cpu):
        raise ValueError(f"device must be 'gpu', None, or 'cpu' for inputs there, not {device!r}")
    if training:
        require_one_device("amp.explain", net)
    with install.hold(*install.MIXED):
        net(*inputs)  # finish deferred initialisation before the parameters are copied
        with under(net, policy):
            mixed = step_seconds(net, inputs, training)
            memory = measure_memory(net, inputs) if training else None
            with scope.observed_by(Profiler()) as profiler:
                for _ in range(2):  # the first step's times include compilation
                    profiler.layers.clear()
                    outputs = forward(net, inputs, training)
                    backward = profiler.time_backward(outputs) if outputs else 0.0
            is_quick = mixed < _QUICK_STEP
            gain = _gain_of_larger_batch(net, inputs, mixed, training) if is_quick else 1
        try:
            with in_float32(net, policy):
                plain = step_seconds(net, inputs, training)
            verdict = [f"Mixed precision runs at {plain / mixed:.2f} times the speed of float32."]
        except mx.MXNetError as error:
            cause = str(error).strip().splitlines()[-1]
            plain, verdict = math.nan, [f"Stock's float32 kernels fail on this model ({cause})."]
        pure_policy = replace(policy, level="O3", keep_norm_fp32=False, guard=False)
        with under(net, pure_policy, prepare=True):
            pure = step_seconds(net, inputs, training)
    if is_off:
        verdict.append(f"AMP is off; these figures are for amp.init('{policy.dtype}').")
    if on_cpu:
        verdict += _machine_causes(policy)
    verdict += [*_policy_causes(net, policy), *_model_causes(net, profiler, gain)]
    times = {FLOAT32: plain, "mixed": mixed, "pure 16-bit": pure}
    return Explanation(
        profiler.layers, times, verdict, memory, training=training, backward_seconds=backward
    )


def _gain_of_larger_batch(
    net: Block, inputs: Sequence[Any], seconds: float, training: bool
) -> float:
    """Returns how many times faster each example is processed in a larger batch."""

    def repeated(x: Any) -> Any:
        is_array = isinstance(x, nd.NDArray)
        return invoke("repeat", [x], repeats=_BATCH_FACTOR, axis=0) if is_array else x

    try:
        return _BATCH_FACTOR * seconds / step_seconds(net, map_leaves(repeated, inputs), training)
    except (ValueError, AssertionError, RuntimeError):  # this model's batch is not on axis 0
        return 1


def _machine_causes(policy: Policy) -> Iterator[str]:
    if loader.absence():
        yield f"The native core is absent ({loader.absence()}), so every layer is emulated."
    elif policy.dtype == FLOAT16:
        yield "float16 has no arithmetic on a CPU: it saves memory, and computes in float32."
    elif not machine.has_native_bfloat16():
        yield "There is no native bf16 on this CPU: bfloat16 saves memory, and computes in float32."
    threads, cores = machine.thread_count(), share_of_cores()
    if threads < cores:
        yield f"Too few threads: {threads} on {cores} cores. Start with OMP_NUM_THREADS={cores}."


def _policy_causes(net: Block, policy: Policy) -> Iterator[str]:
    if not policy.channels_last and blocks.has_convolution(net):
        yield "The layout pass is off. Pass layout_optimization=True to amp.init."
    if guarded := weight_status.guarded_in(net, policy):
        yield f"The guard keeps the layers of these weights in float32: {few(guarded)}."


def _model_causes(net: Block, profiler: Profiler, gain: float) -> Iterator[str]:
    if profiler.has_eager_layers or not any(map(blocks.is_hybridized, blocks.descendants(net))):
        yield "The model is not hybridized, so Python runs for each layer. Call net.hybridize()."
    if gain > 2:
        yield f"The batch is too small: {_BATCH_FACTOR}x as large is {gain:.1f}x faster a sample."
    if slow := [x.name for x in profiler.layers if x.lowering == "fallback"]:
        yield f"On the fallback, in float32 between two casts: {few(slow)}."
