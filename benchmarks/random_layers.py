"""Times layers and short chains, drawn at random, in bfloat16 against stock float32.

It prints each model that is slower than stock, and the geometric mean of all ratios. The two sides
are processes that run in turn, and a ratio is the median over the rounds. A training step is a
forward and a backward pass. A model that stock cannot run is replaced by the next one.

    python benchmarks/random_layers.py --seed 1 --save results.json
    python benchmarks/random_layers.py --losers-of results.json --profile
"""

import argparse
import dataclasses
import itertools
import json
import os
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sides.layer_draws import KINDS, Draw, draws
from steps import HERE, Side

LOSES, LOSES_BADLY = 0.9, 0.75
#: A few rounds are off by a tenth, so a model under this ratio is timed anew with more of them.
CLOSE, MORE_ROUNDS = 1.0, 4


def compare(stock: Side, ours: Side, rounds: int, draw: Draw) -> float:
    for _, side in itertools.product(range(rounds), (stock, ours)):
        side.take_turn()
    if ours.failure or stock.failure:
        raise SystemExit(f"{'gluon_mp' if ours.failure else 'stock'} fails on {draw}")
    return statistics.median(a / b for a, b in zip(stock.rounds, ours.rounds, strict=True))


def measure(models: Iterator[Draw], options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields a row for each model that stock can run."""
    with ExitStack() as stack:

        def start(name: str) -> Side:
            clock = "cpu" if options.cpu_time else "wall"
            command = [sys.executable, str(HERE / "sides" / "layer_side.py"), name, clock]
            return Side(stack, command, options.threads, options.patience, options.package)

        stock, ours = start("fp32"), start(options.side)
        for draw in models:
            spec = dataclasses.asdict(draw)
            stock.ask(json.dumps(spec))
            if stock.failure:
                stock = start("fp32")
                continue
            profile = ours.ask(json.dumps(spec)).get("profile")
            stock.rounds, ours.rounds = [], []
            ratio = compare(stock, ours, options.rounds, draw)
            if ratio < CLOSE:
                stock.rounds, ours.rounds = [], []
                ratio = compare(stock, ours, MORE_ROUNDS * options.rounds, draw)
            seconds = statistics.median(stock.rounds)
            yield {"draw": spec, "ratio": ratio, "stock seconds": seconds, "profile": profile}


def summary(name: str, ratios: list[float]) -> str:
    counts = [sum(ratio < limit for ratio in ratios) for limit in (LOSES, LOSES_BADLY)]
    means = f"{statistics.geometric_mean(ratios):.2f}x | {min(ratios):.2f}x"
    return f"| {name} | {len(ratios)} | {counts[0]} | {counts[1]} | {means} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=int, default=300)
    add("--kind", nargs="+", choices=list(KINDS), default=list(KINDS))
    add("--losers-of", type=Path, help="run only the losers in a file that --save has written")
    add("--least", type=float, default=2e7, help="work in a forward pass, in multiplications")
    add("--most", type=float, default=4e8)
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    add(
        "--side", choices=["ours", "unguarded", "fp32"], default="ours", help="fp32 shows the noise"
    )
    add("--patience", type=float, default=60, help="seconds for a side to warm up")
    add("--package", help="a built checkout of another commit, to time instead of this one")
    add("--profile", action="store_true", help="show each loser's milliseconds by native layer")
    add("--save", type=Path, help="where to write every result, as JSON")
    options = parser.parse_args()

    models = draws(options.seed, options.least, options.most)
    if options.losers_of:
        earlier = json.loads(options.losers_of.read_text())
        models = (Draw(**row["draw"]) for row in earlier if row["ratio"] < LOSES)
    chosen = (draw for draw in models if draw.kind in options.kind)
    rows = []
    for row in itertools.islice(measure(chosen, options), options.count):
        rows.append(row)
        if row["ratio"] < LOSES:
            print(
                f"{row['ratio']:.2f}x of {row['stock seconds'] * 1e3:.1f} ms: {Draw(**row['draw'])}"
            )
            print(f"      {row['profile']}\n" if options.profile else "", end="", flush=True)
    if options.save:
        options.save.write_text(json.dumps(rows))
    print(f"\n| kind | models | under {LOSES}x | under {LOSES_BADLY}x | geometric mean | worst |")
    print("|---" * 6 + "|")
    for name, kinds in [*((kind, [kind]) for kind in KINDS), ("all", list(KINDS))]:
        if ratios := [row["ratio"] for row in rows if row["draw"]["kind"] in kinds]:
            print(summary(name, ratios))


if __name__ == "__main__":
    main()
