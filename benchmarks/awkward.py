"""Times the programs of `sides/awkward/` against stock float32, in turn, with their memory.

python benchmarks/awkward.py
python benchmarks/awkward.py "changing scalar" "constant scalar"

The row for GPVAR needs GluonTS, which the environment of `make test-clients` has.
"""

import argparse
import os
import re
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from sides.awkward import STEPS
from sides.workloads import processor
from steps import TURN_SECONDS, Side


def mebibytes(side: Side) -> str:
    """The memory of a running side above that of its imports: at its peak, and now."""
    status = Path(f"/proc/{side.process.pid}/status").read_text()
    sizes = side.facts["bytes"], int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) << 10
    return ", ".join(str((size - side.facts["idle"]) >> 20) for size in sizes)


def measure(name: str, rounds: int, threads: int) -> str:
    with ExitStack() as stack:
        command = [sys.executable, "-m", "sides.awkward", name]
        stock, ours = sides = [
            Side(stack, [*command, x], threads, 120, None, waits=False) for x in ("stock", "ours")
        ]
        for side in sides:
            side.wait()
        # A short step gets twice the rounds: they are cheap, and its times are noisier.
        for turn in range(2 * rounds):
            if turn < rounds or max(stock.rounds, default=0) < TURN_SECONDS:
                for side in sides:
                    side.take_turn(str(TURN_SECONDS))
        if stock.failure or ours.failure:
            return f"| {name} | {stock.failure or ours.failure} | | | |"
        memory = " | ".join(map(mebibytes, (stock, ours)))
    ratio = statistics.median(a / b for a, b in zip(stock.rounds, ours.rounds, strict=True))
    return f"| {name} | {statistics.median(ours.rounds) * 1e3:.4g} | {ratio:.2f}x | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of: {'; '.join(STEPS)} (all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if unknown := set(options.programs) - set(STEPS):
        parser.error(f"there is no program {min(unknown)!r}")
    print(f"{processor()}, {options.threads} threads\n")
    print("| program | ms a step | against stock | stock's MiB: peak, at the end | ours |")
    print("|---" * 5 + "|")
    for name in options.programs or STEPS:
        print(measure(name, options.rounds, options.threads), flush=True)


if __name__ == "__main__":
    main()
