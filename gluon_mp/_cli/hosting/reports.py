"""`run --explain` and `--verify`: reports on each of the program's models when it first runs."""

import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from mxnet import autograd, nd
from mxnet.gluon import Block

from ... import _warnings, amp
from ..._arrays.casts import asnumpy
from ..._arrays.nesting import arrays_in
from ..._compiler.exported import parameters_of
from ..._export.stock_model import as_block
from ..._inspect import sandbox
from ..._inspect.comparison import relative_error
from ..._inspect.random_replay import with_isolated_rng
from ..._mxnet import binding
from ..._runtime import scope
from ..._runtime.launch import launch
from ..errors import last_line

#: A program that calls its layers one by one has many "models". Only this many get a report.
_MOST_REPORTS = 8
_TOLERANCE = 0.02


class Reporter:
    """Runs extra passes on copies of a model's parameters, and prints what they show."""

    def __init__(self, explain: bool, verify: bool) -> None:
        self._sections = [_explanation] * explain + [_verification] * verify
        self._blocks: WeakSet[Block] = WeakSet()
        #: The parameters' names of each executor seen. A BucketingModule has many for one model.
        self._executors: set[frozenset[str]] = set()
        self.count = 0
        self.is_busy = False

    def before_block(self, net: Block, inputs: Sequence[Any]) -> None:
        if net in self._blocks or not self._is_due(inputs):
            return
        self._blocks.add(net)
        if net.collect_params().keys():  # a loss or a transform has none
            self._report(net.name, net, inputs, autograd.is_recording())

    def before_executor(self, executor: Any, training: bool) -> None:
        symbol = binding.symbol_of(executor)
        bound = binding.arrays_of(executor, symbol.list_inputs())
        trained = {name for name, x in bound.items() if x.request != "null"}
        weights = frozenset(parameters_of(symbol, trained))
        inputs = {name: x.array for name, x in bound.items() if name not in weights}
        if weights and weights not in self._executors and self._is_due(list(inputs.values())):
            self._executors.add(weights)
            net = as_block(symbol, list(inputs), {x: bound[x].array for x in weights}, trained)
            self._report("a Module", net, list(inputs.values()), training and bool(trained))

    def _is_due(self, inputs: Sequence[Any]) -> bool:
        """False for a call on constants, such as the zeros from which a program infers shapes."""
        if self.is_busy or self.count >= _MOST_REPORTS or not scope.casting_policy():
            return False
        values = (asnumpy(x) for x in arrays_in(inputs) if x.size)
        return any(x.size == 1 or x.min() != x.max() for x in values)

    def _report(self, name: str, net: Block, inputs: Sequence[Any], training: bool) -> None:
        self.count, self.is_busy = self.count + 1, True
        print(f"gluon-mp: {name}, in {'training' if training else 'inference'}:", file=sys.stderr)
        try:
            if any(
                param.shape is None or 0 in param.shape for param in net.collect_params().values()
            ):
                with autograd.pause():  # initialise them from the program's own random stream
                    net(*inputs)
            with_isolated_rng(lambda: self._print(net, inputs, training))
        except Exception as error:  # the program must go on, whatever its model makes of this
            print(f"gluon-mp: no report on {name} ({last_line(error)})", file=sys.stderr)
        finally:
            self.is_busy = False

    def _print(self, net: Block, inputs: Sequence[Any], training: bool) -> None:
        policy = scope.casting_policy()
        assert policy is not None
        with sandbox.under(net, policy):
            sandbox.forward(net, inputs, training)
        # The exit summary is about the program's settings, so drop what the other trials add to it.
        tally = {why: set(ops) for why, ops in launch.tally.items()}
        try:
            for section in self._sections:
                report, remedy = section(net, inputs, training)
                if remedy and _warnings.flags_apply():
                    report += f"\nWithout editing the program: {remedy}"
                print(report, end="\n\n", file=sys.stderr, flush=True)
        finally:
            launch.tally.clear()
            launch.tally.update(tally)


def _explanation(net: Block, inputs: Sequence[Any], training: bool) -> tuple[str, str]:
    """The report, and the flags that act on what it says."""
    flags = "--threads, --opt-level, --master, --state-dtype, --fp32-ops and --no-guard"
    return repr(amp.explain(net, *inputs, training=training)), f"{flags} change those settings."


def _verification(net: Block, inputs: Sequence[Any], training: bool) -> tuple[str, str]:
    """The same for `amp.verify`. That runs training passes, so inference compares only outputs."""
    remedy = "try --fp32-ops with operators from the summary at exit, or another --target-dtype."
    if training:
        report = amp.verify(net, *inputs, tolerance=_TOLERANCE)
        if names := [block.name for block in report.fp32_layers if block is not net]:
            return repr(report), f"--keep-fp32 {','.join(names)}"
        return repr(report), "" if report.ok else remedy
    errors = _output_errors(net, inputs)
    is_ok = max(errors) <= _TOLERANCE
    lines = [f"{'OK' if is_ok else 'NOT OK'} for the tolerance of {_TOLERANCE}:"]
    lines += (f"  output {i}: relative error {x:.2g}" for i, x in enumerate(errors))
    return "\n".join(lines), "" if is_ok else remedy


def _output_errors(net: Block, inputs: Sequence[Any]) -> list[float]:
    policy, sides = scope.casting_policy(), []
    assert policy is not None
    for side in (sandbox.under, sandbox.in_float32):
        with side(net, policy):
            outputs: list[nd.NDArray] = arrays_in(sandbox.call(net, inputs))
            sides.append([asnumpy(y).astype(np.float64) for y in outputs])
    return list(map(relative_error, *sides))
