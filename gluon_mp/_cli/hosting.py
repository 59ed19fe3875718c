"""What `gluon-mp run` does inside the program's process."""

import atexit
import functools
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from mxnet.gluon import Block

from .. import amp
from .._dtypes import HALVES
from .._mxnet.buffers import trainer_of
from .._runtime import patch_table, preparing
from .._runtime.state import runtime
from .._training.adoption import step_count
from .._training.trainer import Trainer

_MOST_NAMES = 6


def start(settings: dict[str, Any], storage: dict[str, str]) -> None:
    amp.init(**settings, adopt_trainers=True)
    runtime.is_provisional, runtime.storage = True, storage
    if runtime.policy and runtime.policy.parameter_dtype in HALVES:
        runtime.on_model = functools.partial(_prepare, WeakSet())
    stand_ins = {name: getattr(amp, name) for name in patch_table.STOCK_AMP_NAMES}
    stand_ins["init"] = functools.partial(_init_as_stock, settings)
    atexit.register(_report, patch_table.hold(*patch_table.stock_amp(stand_ins)))


def _init_as_stock(
    settings: dict[str, Any],
    target_dtype: Any = None,
    target_precision_ops: Any = None,
    conditional_fp32_ops: Any = None,
    fp32_ops: Any = None,
) -> None:
    """The program's lists of operators hold. Its dtype was for a GPU, so the command's does."""
    runtime.is_provisional = True
    amp.init(
        **settings,
        target_precision_ops=target_precision_ops,
        conditional_fp32_ops=conditional_fp32_ops,
        fp32_ops=fp32_ops,
    )


def _prepare(seen: "WeakSet[Block]", net: Block) -> None:
    """The program does not call `amp.prepare`, so a model gets its dtypes when it first runs."""
    if net not in seen and runtime.policy:
        seen.add(net)
        trainers = {trainer_of(param) for param in net.collect_params().values()} - {None}
        if all(isinstance(trainer, Trainer) for trainer in trainers):
            preparing.prepare(net, runtime.policy)


def _report(hold: object) -> None:
    """It is given the hold on stock AMP's patches so that they last until now."""
    for line in _summary():
        print(f"gluon-mp: {line}", file=sys.stderr)


def _summary() -> Iterator[str]:
    tally, steps = dict(runtime.tally), step_count()
    if runtime.policy is None or not (tally or steps.steps):
        yield "no model ran in mixed precision in this process"
        return
    yield f"in {runtime.policy.dtype}: {_listed(tally.pop('', set())) or 'nothing'}"
    for why, ops in sorted(tally.items()):
        yield f"in float32, as {why}: {_listed(ops)}"
    yield f"{steps.skipped} of {steps.steps} checked steps were skipped for a non-finite gradient"


def _listed(ops: set[str]) -> str:
    names = sorted({op.lstrip("_") for op in ops})
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
