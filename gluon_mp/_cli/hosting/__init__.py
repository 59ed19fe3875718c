"""What `gluon-mp run` does inside the program's process."""

import atexit
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

from mxnet import autograd
from mxnet.gluon import Block, Parameter

from ... import _warnings, amp
from ..._dtypes import FLOAT16, HALVES
from ..._mxnet.gluon.blocks import descendants
from ..._mxnet.gluon.buffers import parameter_dtypes, trainer_of
from ..._mxnet.registry import registered_name
from ..._runtime import install, preparing
from ..._runtime.frontends import blocks, executor
from ..._runtime.launch import launch
from ..._runtime.scope import active_policy
from ..._training import updaters
from ..._training.stepping.stepper import step_counts
from ..._training.trainer import Trainer
from ..._warnings import warn_once
from ...amp import _setup, _stock_amp
from .. import precision_report
from .reports import Reporter


def start(settings: dict[str, Any]) -> None:
    """Calls `amp.init` for the program, and redirects `mxnet.contrib.amp` to ours.

    `settings["init"]` is None for `--target-dtype float32`, which only makes MXNet importable.
    """
    if (init := settings["init"]) is None:
        return
    amp.init(**init)
    _warnings.flags_apply = _flags_apply
    _setup.is_provisional, updaters.default_storage = True, settings["storage"]
    if (policy := active_policy()) and policy.parameter_dtype in HALVES:
        blocks.on_model = _PrepareOnFirstCall()
    hold = _stock_amp.redirect(vars(amp), partial(_init_again, init))
    atexit.register(_report, init, _ModelWatcher(settings), hold)


def _flags_apply() -> bool:
    """False once the program's own call of gluon_mp's `amp.init` has replaced the flags."""
    return _setup.is_provisional


def _init_again(settings: dict[str, Any], **lists: Any) -> None:
    """Adds the program's lists of operators to the command's, which win where the two disagree."""
    flagged = {key: settings.get(key, []) for key in ("fp32_ops", "target_precision_ops")}
    taken = {registered_name(op) for ops in flagged.values() for op in ops}
    for key, ops in flagged.items():
        lists[key] = [
            *ops,
            *(op for op in lists.get(key) or () if registered_name(op) not in taken),
        ]
    _setup.is_provisional = True
    amp.init(**settings | lists)
    _setup.is_provisional = True


class _ModelWatcher:
    """Applies --keep-fp32, --explain and --verify to each model just before it is called."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._kept = frozenset(settings["keep_fp32"])
        self._seen: WeakSet[Block] = WeakSet()
        #: The names of --keep-fp32 that no Block has had so far.
        self.unmatched = set(self._kept)
        wanted = settings["explain"], settings["verify"]
        self.reporter = Reporter(*wanted) if any(wanted) else None
        if self._kept or self.reporter:
            blocks.before_model = self._before_block
        if self.reporter:
            executor.before_forward = self.reporter.before_executor

    def _before_block(self, net: Block, inputs: Sequence[Any]) -> None:
        if self._kept and net not in self._seen:
            self._seen.add(net)
            chosen = [block for block in descendants(net) if block.name in self._kept]
            self.unmatched -= {block.name for block in chosen}
            if chosen:
                amp.keep_fp32(*chosen)
        if not self.reporter or self.reporter.is_busy:
            return
        # At O2, cast the parameters for the program's own call, and not for the report's calls.
        prepare, blocks.on_model = blocks.on_model, None
        try:
            if prepare:
                prepare(net)
            self.reporter.before_block(net, inputs)
        finally:
            blocks.on_model = prepare


class _PrepareOnFirstCall:
    """At O2 and O3, casts a model's parameters to 16 bits when the model is first called.

    An unchanged program never calls `amp.prepare`, so this hook does it.
    """

    def __init__(self) -> None:
        self._seen: WeakSet[Block] = WeakSet()
        self._recorded: WeakSet[Block] = WeakSet()
        #: Parameters whose `data()` or `grad()` the program has called. Casting would replace those
        #: arrays and leave the program with stale ones, so their models stay float32.
        self._accessed: WeakSet[Parameter] = WeakSet()
        self._hold = install.hold(*install.parameter_access(self._accessed.add))

    def __call__(self, net: Block) -> None:
        recording, policy = autograd.is_recording(), active_policy()
        if net in (self._recorded if recording else self._seen) or not policy:
            return
        params = list(net.collect_params().values())
        trainers = {trainer_of(param) for param in params} - {None}
        is_manual = recording and not trainers and any(p.grad_req != "null" for p in params)
        if net in self._seen:
            if is_manual and not parameter_dtypes(params).isdisjoint(HALVES):
                warn_once(
                    "a model with 16-bit parameters is recorded without a Trainer, so it has no "
                    "masters, and small updates by hand are lost.",
                    "--opt-level O1 keeps the parameters in float32",
                )
        elif is_manual or any(param in self._accessed for param in params):
            cause = (
                "has no Trainer" if is_manual else "handed out their arrays before its first call"
            )
            warn_once(
                f"a model's parameters stay float32, as at O1, since it {cause}.",
                "--opt-level O1 gives the same, without this warning",
            )
        elif all(isinstance(trainer, Trainer) for trainer in trainers):
            preparing.prepare(net, policy)
        self._seen.add(net)
        if recording:
            self._recorded.add(net)


def _report(init: dict[str, Any], watcher: _ModelWatcher, hold: object) -> None:
    """Prints the exit summary. The unused `hold` keeps our patches of MXNet alive until exit."""
    for line in _summary(init if _flags_apply() else None, watcher):
        print(f"gluon-mp: {line}", file=sys.stderr)


def _summary(flags: dict[str, Any] | None, watcher: _ModelWatcher) -> Iterator[str]:
    policy, checked, skipped = active_policy(), step_counts["checked"], step_counts["skipped"]
    if watcher.unmatched:
        names = ", ".join(sorted(watcher.unmatched))
        yield f"--keep-fp32 had no effect for {names}: no Block of that name ran. See --explain."
    if policy is None or not (launch.tally or checked):
        yield "no model ran in mixed precision in this process"
        return
    if watcher.reporter and not watcher.reporter.count:
        yield "there is no report, since no model with parameters was called on varying values"
    if flags is None:
        yield "the program's own amp.init chose the settings, so change them there"
    yield from precision_report.lines(flags)
    if checked:
        text = f"{skipped} of {checked} checked steps were skipped for a non-finite gradient."
        if skipped and flags and policy.dtype == FLOAT16:
            text += " A few are normal in float16; on a CPU, --target-dtype bfloat16 avoids them."
        elif skipped and flags:
            text += " --target-dtype float32 shows whether the program itself gives NaNs."
        yield text
