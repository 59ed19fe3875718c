"""The files of a run: its arguments, metrics, curves and checkpoint."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .user_files import read_lines, replacing

ARGUMENTS = "args.json"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
CURVES = "curves.png"
BEST, FINAL = "best.params", "final.params"
#: Names the scripts' own outputs, one a line, to tell them from other files in the folder.
_OUTPUTS = ".outputs"


def note_output(folder: Path, name: str) -> None:
    if name not in _outputs(folder):
        with replacing(folder / _OUTPUTS) as scratch:
            scratch.write_text("".join(f"{line}\n" for line in [*_outputs(folder), name]))


def _outputs(folder: Path) -> list[str]:
    return read_lines(folder / _OUTPUTS) if (folder / _OUTPUTS).exists() else []


def set_aside(folder: Path) -> Path | None:
    """Moves an earlier run's results into a subfolder, where a new run cannot overwrite them."""
    if not (folder / CHECKPOINT).exists():
        return None
    names = (folder / f"previous-{n}" for n in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir()
    results = {ARGUMENTS, CHECKPOINT, METRICS, CURVES, _OUTPUTS, *_outputs(folder)}
    for file in [file for file in folder.iterdir() if file.name in results]:
        file.rename(aside / file.name)
    return aside


def read_arguments(folder: Path) -> dict[str, Any]:
    file = folder / ARGUMENTS
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}); remove it and repeat its flags") from error


def is_run(folder: Path) -> bool:
    return (folder / ARGUMENTS).is_file() and (folder / CHECKPOINT).is_file()


def final_weights(folder: Path) -> Path:
    """The weights that the run in `folder` ended with. An unfinished run is refused."""
    saved = read_arguments(folder)
    if not saved:
        raise InputError(f"{folder} is not a run: it has no {ARGUMENTS}; name a run's --save-dir")
    # A run that was extended and then stopped still has the file of its earlier end.
    planned, done = saved.get("num_epochs") or saved.get("epochs"), _epochs_done(folder)
    if (folder / FINAL).is_file() and not 0 < done < (planned or 0):
        return folder / FINAL
    resumable = (folder / CHECKPOINT).is_file()
    remedy = f"continue it with --resume {folder}" if resumable else "train it again"
    if (folder / BEST).is_file():
        remedy += f", or name {folder / BEST}"
    raise InputError(f"the run in {folder} is unfinished ({done} of {planned} epochs); {remedy}")


def _epochs_done(folder: Path) -> int:
    try:
        return int(json.loads(read_lines(folder / METRICS)[-1])["epoch"]) + 1
    except (InputError, LookupError, TypeError, ValueError):
        return 0


def write_arguments(folder: Path, arguments: dict[str, Any]) -> None:
    with replacing(folder / ARGUMENTS) as scratch:
        scratch.write_text(json.dumps(arguments, indent=2, default=str) + "\n")


def write_metrics(folder: Path, history: list[dict[str, Any]]) -> None:
    with replacing(folder / METRICS) as scratch:
        scratch.write_text("".join(json.dumps(row) + "\n" for row in history))


def plot_curves(folder: Path, history: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it
    from matplotlib.ticker import MaxNLocator

    names = [name for name in history[-1] if name != "epoch"]
    columns = min(3, len(names))
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(4 * columns, 3 * rows))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.16 / rows, hspace=0.45, wspace=0.25)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, title=name, xlabel="epoch")
        values = np.array([row.get(name) for row in history], float)
        axes.plot([row["epoch"] for row in history], values, ".-")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    with replacing(folder / CURVES) as scratch:
        figure.savefig(scratch)
