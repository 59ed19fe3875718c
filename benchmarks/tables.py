"""Turns the rows that steps.py has measured into the manual's tables and its chart."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from sides.workloads import GROUPS, parse

ROOT = Path(__file__).parent.parent
STOCK = "stock float32"
#: The rows that the README repeats, with their names there.
_HEADLINES = {
    "ResNet-50": "ResNet-50 training, batch 16",
    "MobileNetV2": "MobileNetV2 training, batch 16",
    "Transformer": "Transformer training, 16 x 128 tokens",
    "LSTM": "LSTM language model training",
    "ResNet-50 inference, 1": "ResNet-50 serving, batch 1",
    "ResNet-50 inference, 16": "ResNet-50 serving, batch 16",
    "tiny MLP": "A tiny MLP's training",
}


class Row(TypedDict):
    name: str
    machine: str
    seconds: float
    #: For each rival, its time over ours, or why it has none.
    ratios: dict[str, float | str]
    #: Our peak memory over stock float32's.
    memory: float
    #: In serving, the relative L2 error of each rival's outputs, and of ours.
    errors: dict[str, float]


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    header, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *rest])


def _ratio(row: Row, rival: str) -> str:
    ratio = row["ratios"].get(rival, "")
    return ratio if isinstance(ratio, str) else f"{ratio:.2f}x"


def _rivals(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(rival for row in rows for rival in row["ratios"]))


def steps_table(rows: Sequence[Row], rivals: Sequence[str] = ()) -> str:
    rivals = rivals or _rivals(rows)
    lines = [["Work", "ms a step", *(f"Against {rival}" for rival in rivals), "Memory"]]
    for row in rows:
        milliseconds = row["seconds"] * 1e3
        step = f"{milliseconds:,.{1 if milliseconds < 10 else 0}f}"
        lines.append([row["name"], step, *(_ratio(row, x) for x in rivals), f"{row['memory']:.2f}"])
    return _markdown(lines)


def runtimes_table(rows: Sequence[Row]) -> str:
    """A line for each way to serve, with its largest error over the rows."""
    speeds = (f"gluon_mp against it, batch {parse(row['name']).batch}" for row in rows)
    lines = [["Served by", *speeds, "Its error"]]
    for side in ("gluon_mp", *_rivals(rows)):
        errors = [row["errors"][side] for row in rows if side in row["errors"]]
        error = f"{max(errors):.2g}" if errors else ""
        lines.append([side, *(_ratio(row, side) for row in rows), error])
    return _markdown(lines)


def tables(rows: Sequence[Row]) -> dict[str, str]:
    """Each table that has a row, by its name in the manual's comments."""
    groups = {key: [x for x in rows if x["name"] in names] for key, names in GROUPS.items()}
    groups["other"] = [x for x in rows if not any(x["name"] in names for names in GROUPS.values())]
    found = {"machine": "Measured on " + "; ".join(sorted({row["machine"] for row in rows})) + "."}
    for key, group in groups.items():
        if group:
            found[key] = steps_table(group, [STOCK] if key == "serving" else ())
    if groups["serving"]:
        found["runtimes"] = runtimes_table(groups["serving"])
    by_name = {row["name"]: row for row in rows}
    headlines = [by_name[name].copy() for name in _HEADLINES if name in by_name]
    for row in headlines:
        row["name"] = _HEADLINES[row["name"]]
    return found | ({"headlines": steps_table(headlines, [STOCK])} if headlines else {})


def update_manual(rows: Sequence[Row]) -> None:
    """Replaces the text between `<!-- benchmark: NAME -->` and `<!-- end -->`, and the chart."""
    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        text = page.read_text()
        for name, table in tables(rows).items():
            start = f"<!-- benchmark: {name} -->"
            text = re.sub(f"(?s){start}.*?(?=<!-- end -->)", f"{start}\n{table}\n", text)
        page.write_text(text)
    draw(rows, ROOT / "docs/speed.png")


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rivals = [x for x in _rivals(rows) if x == STOCK or x.startswith("PyTorch")]
    figure = Figure((8, 1.4 + 0.12 * len(rows) * (len(rivals) + 0.6)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(rivals)
    for offset, rival in enumerate(rivals):
        ratios = {i + offset * height: row["ratios"].get(rival) for i, row in enumerate(rows)}
        ran = {place: ratio for place, ratio in ratios.items() if isinstance(ratio, float)}
        bars = axes.barh([*ran], [*ran.values()], height, align="edge", label=f"against {rival}")
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=7)
    axes.set_yticks([i + 0.4 for i in range(len(rows))], [row["name"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.15 * max(axes.get_xlim())), ylim=(len(rows), -0.2))
    figure.suptitle("How many times as fast a step is with gluon_mp, in bfloat16")
    axes.set_title(rows[0]["machine"], fontsize=8)
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)
