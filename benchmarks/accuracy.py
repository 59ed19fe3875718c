"""Tabulates and plots runs of the example scripts that differ in their precision and seed.

    python benchmarks/accuracy.py --plot curves.png runs/float32-0 runs/float32-1 runs/bfloat16-0

A folder's name, up to its last hyphen, says which group it belongs to. The first group is the
reference: another is within seed noise if its mean differs by less than the first one's range.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--score", default="val_top1")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    groups: dict[str, list[list[dict[str, float]]]] = defaultdict(list)
    for folder in options.folders:
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        groups[folder.name.rpartition("-")[0]].append([json.loads(line) for line in lines])
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = dict(zip(("train_loss", options.score), figure.subplots(1, 2), strict=True))
    print(f"| Precision | `{options.score}`, by seed | Mean | Difference | Within seed noise |")
    print("|---" * 5 + "|")
    reference = [run[-1][options.score] for run in next(iter(groups.values()))]
    noise = max(reference) - min(reference)
    for number, (name, runs) in enumerate(groups.items()):
        scores = [run[-1][options.score] for run in runs]
        gap = statistics.mean(scores) - statistics.mean(reference)
        verdict = f"{gap:+.3f} | {'yes' if abs(gap) < noise else 'no'}"
        print(
            f"| {name} | {', '.join(f'{x:.3f}' for x in scores)} | {statistics.mean(scores):.3f} "
            f"| {verdict if number else f'| range {noise:.3f}'} |"
        )
        for key, axes in panels.items():
            axes.set(xlabel="epoch", ylabel=key, xticks=range(len(runs[0])))
            for index, run in enumerate(runs):
                label = None if index else name
                axes.plot(
                    [line[key] for line in run], ".-", color=f"C{number}", alpha=0.7, label=label
                )
    panels["train_loss"].legend()
    if options.plot:
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
