"""Fine-tunes published weights in each precision with three seeds, and compares the scores.

    python benchmarks/accuracy.py flowers5 --data-dir flowers5 --runs runs/flowers5

Finished runs are kept and a stopped one is resumed, so the command can simply be repeated. Without
--data-dir it trains nothing, and tabulates the runs that have finished. A precision is within seed
noise if its mean differs from float32's by less than the range of float32's three seeds.
Other flags, such as --num-epochs 3, go to each run.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

WEIGHTS = "hf:timm/resnet18.tv_in1k"
#: For each data set, the command and the score.
TASKS = {
    "flowers5": (
        "classify --input-size 160 --num-epochs 2 --lr 0.0003 --min-crop-area 0.5",
        "val_top1",
    ),
    "camvid11": (
        "segment --num-classes 11 --base-size 96 --crop-size 64 --batch-size 8 --epochs 2",
        "val_miou",
    ),
}
PRECISIONS = {
    "float32": "",
    "O1": "--amp --target-dtype bfloat16 --auto-layout",
    "O2": "--opt-level O2 --target-dtype bfloat16 --auto-layout",
    "float16": "--amp --target-dtype float16 --auto-layout",
}
SEEDS = range(3)


def is_finished(run: Path) -> bool:
    return (run / "final.params").exists()


def train(command: str, data: Path, runs: Path) -> None:
    for seed in SEEDS:
        for precision, flags in PRECISIONS.items():
            run = runs / f"{precision}-{seed}"
            if is_finished(run):
                continue
            words = f"{command} {flags} --weights {WEIGHTS} --seed {seed}".split()
            words += ["--data-dir", str(data), "--save-dir", str(run)]
            words += ["--resume"] if (run / "checkpoint.safetensors").exists() else []
            subprocess.run([sys.executable, "-m", "gluon_mp", *words], check=True)


def final_scores(runs: Path, precision: str, score: str) -> list[float]:
    finished = filter(is_finished, (runs / f"{precision}-{seed}" for seed in SEEDS))
    return [json.loads((r / "metrics.jsonl").read_text().splitlines()[-1])[score] for r in finished]


def tabulate(runs: Path, score: str) -> None:
    print(f"| Precision | `{score}`, by seed | Mean | Less float32's | Within seed noise |")
    print("|---" * 5 + "|")
    reference = final_scores(runs, "float32", score)
    for precision in PRECISIONS:
        scores = final_scores(runs, precision, score)
        cells = [precision, ", ".join(f"{x:.3f}" for x in scores), "", "", "too few runs"]
        if len(scores) == len(reference) == len(SEEDS):
            mean, noise = statistics.mean(scores), max(reference) - min(reference)
            gap = mean - statistics.mean(reference)
            cells[2:] = f"{mean:.3f}", f"{gap:+.3f}", "yes" if abs(gap) < noise else "no"
            if precision == "float32":
                cells[3:] = "", f"its range is {noise:.3f}"
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data-dir", type=Path, help="the unpacked data set")
    parser.add_argument("--runs", type=Path, required=True, help="a folder for the twelve runs")
    options, extra = parser.parse_known_args()
    command, score = TASKS[options.task]
    if options.data_dir:
        train(" ".join([command, *extra]), options.data_dir, options.runs)
    tabulate(options.runs, score)


if __name__ == "__main__":
    main()
