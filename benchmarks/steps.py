"""Times whole steps and peak memory: gluon_mp against stock MXNet and, if given, other frameworks.

Each configuration (a "side") is a process with the same threads. They run in turn, and a ratio is
the median over the rounds. A side that fails or is far too slow is reported as such.
Other sides run in bfloat16 only where the CPU has it. Memory is the peak above the imports.

    python benchmarks/steps.py ResNet-50 densenet121:8:224
    python benchmarks/steps.py --torch-python TORCH_ENV/bin/python --update-manual

Each row is saved as soon as it is measured, and --resume continues an interrupted run.
"""

import argparse
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import tables
from sides.workloads import GROUPS, WORKLOADS, Workload, has_native_bf16, parse, processor

HERE = Path(__file__).parent
TORCH_SIDES = ("torch bf16", "torch bf16 compiled", "torch fp32", "torch fp32 compiled")
#: For each rival in the tables, the sides that it covers. A table shows the fastest of them.
RIVALS = {
    tables.STOCK: ("fp32",),
    "stock float32, fused by oneDNN": ("stock fused",),
    "stock's AMP": ("stock AMP",),
    "stock's int8": ("stock int8",),
    "PyTorch bfloat16": TORCH_SIDES[:2],
    "PyTorch float32": TORCH_SIDES[2:],
    "ONNX Runtime": ("ONNX Runtime",),
    "OpenVINO": ("OpenVINO",),
    "the baseline": ("baseline",),
}
#: The shortest turn of a side. Short turns spread the machine's noise over all sides alike.
TURN_SECONDS = 0.2


class Side:
    """A process that times steps on request."""

    def __init__(
        self,
        stack: ExitStack,
        command: list[str],
        threads: int,
        patience: float,
        package: str | None,
        waits: bool = True,
    ) -> None:
        """Starts the process. If `waits` is false, call `wait` before anything else."""
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        paths = filter(None, [package or os.environ.get("PYTHONPATH"), str(HERE), str(HERE.parent)])
        env = {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(paths)}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self.log, env=env, bufsize=0
        )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        self.patience, self.failure = patience, ""
        self.rounds: list[float] = []
        self.facts: dict[str, Any] = {}
        if waits:
            self.wait()

    def wait(self) -> None:
        self.facts = self.answer()

    def answer(self) -> dict[str, Any]:
        assert self.process.stdout
        deadline = time.monotonic() + self.patience
        while select.select([self.process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
            line = self.process.stdout.readline()
            if line.startswith(b"@"):
                return json.loads(line[1:])
            if not line:
                self.log.seek(0)
                print(f"  {self.log.read().strip().splitlines()[-1:]}"[:200], file=sys.stderr)
                self.failure = "fails"
                return {}
        self.process.kill()
        self.failure = "times out"
        return {}

    def ask(self, line: str) -> dict[str, Any]:
        assert self.process.stdin
        self.process.stdin.write(line.encode() + b"\n")
        return self.answer()

    def take_turn(self, request: str = "") -> None:
        if not self.failure:
            self.facts.update(self.ask(request))
            self.rounds.append(self.facts.get("seconds", 0))


def plan(work: Workload, options: argparse.Namespace) -> list[dict[str, tuple[str, str]]]:
    """Each side's Python and script, in two groups. The first writes the second's model."""
    is_client = work.library in ("gluonnlp", "gluonts.mx")
    mxnet = options.clients_python if is_client else sys.executable, "mxnet_side.py"
    names, peers = ["fp32", "ours", *["baseline"] * bool(options.baseline)], {}
    if has_native_bf16() and not options.quick:
        names.append("stock AMP")
    if work.serves and not options.quick:
        names += ["stock fused", "stock int8"]
        peers["ONNX Runtime"] = sys.executable, "onnx_side.py"
        if options.openvino_python:
            peers["OpenVINO"] = options.openvino_python, "onnx_side.py"
    if options.torch_python and work.has_torch_twin:
        precisions = TORCH_SIDES if has_native_bf16() else TORCH_SIDES[2:]
        wanted = [side for side in precisions if not options.no_compile or "compiled" not in side]
        peers |= dict.fromkeys(wanted, (options.torch_python, "torch_side.py"))
    return [dict.fromkeys(names, mxnet), peers]


def measure(name: str, options: argparse.Namespace) -> tables.Row | None:
    """Returns None if gluon_mp's side or stock's fails."""
    sides: dict[str, Side] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for group in plan(parse(name), options):  # a group's sides load at the same time
            for side, (python, script) in group.items():
                package, role = (options.baseline, "ours") if side == "baseline" else (None, side)
                command = [python, str(HERE / "sides" / script), name, role, str(folder)]
                patience = options.patience * (10 if "compiled" in side else 1)
                sides[side] = Side(stack, command, options.threads, patience, package, waits=False)
            for side in group:
                sides[side].wait()
        ours, plain = sides["ours"], sides["fp32"]
        while not (ours.failure or plain.failure):
            # A short step gets twice the rounds: they are cheap, and its times are noisier.
            is_short = max(ours.rounds[-1:] + plain.rounds[-1:], default=0) < TURN_SECONDS
            if len(ours.rounds) >= options.rounds * (2 if is_short else 1):
                break
            for turn in sides.values():
                turn.take_turn(str(TURN_SECONDS))
        else:
            return None
        errors = {} if options.baseline else errors_in(folder)
    used = [side.facts["bytes"] - side.facts["idle"] for side in (ours, plain)]
    precision = "native" if has_native_bf16() else "no native"
    return {
        "name": name,
        "machine": f"{processor()}, which has {precision} bfloat16, with {options.threads} threads",
        "seconds": statistics.median(ours.rounds),
        "ratios": dict(ratios_of(sides)),
        "memory": used[0] / used[1],
        "errors": errors,
    }


def ratios_of(sides: dict[str, Side]) -> Iterator[tuple[str, float | str]]:
    for rival, names in RIVALS.items():
        if found := [sides[name] for name in names if name in sides]:
            ratios = [
                statistics.median(np.divide(side.rounds, sides["ours"].rounds).tolist())
                for side in found
                if not side.failure
            ]
            yield rival, min(ratios) if ratios else found[0].failure


def errors_in(folder: Path) -> dict[str, float]:
    """The relative L2 error, against stock float32, of each side that has saved its outputs."""
    errors = {}
    for rival, (side, *_) in {"gluon_mp": ("ours",), **RIVALS}.items():
        if side != "fp32" and (file := folder / f"{side}.npy").exists():
            expected = np.load(folder / "fp32.npy")
            errors[rival] = float(
                np.linalg.norm(np.load(file) - expected) / np.linalg.norm(expected)
            )
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "workloads",
        nargs="*",
        help=f"MODEL:BATCH:SIZE, {', '.join(GROUPS)}, or of: {'; '.join(WORKLOADS)} (all)",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--patience", type=float, default=60, help="seconds for a side to warm up")
    parser.add_argument("--torch-python", help="the Python of an environment that has PyTorch")
    parser.add_argument("--openvino-python", help="the same for OpenVINO, which only serves")
    parser.add_argument("--clients-python", default=sys.executable, help="for GluonNLP and GluonTS")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--quick", action="store_true", help="of stock's sides, only float32")
    parser.add_argument("--baseline", help="a built checkout of another commit, to run in turn")
    parser.add_argument("--save", type=Path, default=tables.ROOT / "build/benchmark.json")
    parser.add_argument("--resume", action="store_true", help="keep the rows that --save holds")
    parser.add_argument(
        "--update-manual", action="store_true", help="rewrite the manual's tables and its chart"
    )
    options = parser.parse_args()
    names = [name for word in options.workloads or GROUPS for name in GROUPS.get(word, [word])]
    for name in names:
        parse(name)
    rows = json.loads(options.save.read_text()) if options.resume else []
    options.save.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        start = time.monotonic()
        if any(row["name"] == name for row in rows) or not (row := measure(name, options)):
            continue
        rows.append(row)
        options.save.write_text(json.dumps(rows, indent=1))
        line = tables.steps_table([row]).splitlines()[-1]
        print(f"{line} in {time.monotonic() - start:.0f} s", file=sys.stderr)
        if options.update_manual:
            tables.update_manual(rows)
    print(*(text for key, text in tables.tables(rows).items() if key != "headlines"), sep="\n\n")
    if failed := [name for name in names if all(row["name"] != name for row in rows)]:
        raise SystemExit(f"stock's side or gluon_mp's did not finish: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
