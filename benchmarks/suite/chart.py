"""A results file as one picture: a row of wall time, CPU use and memory for each comparison."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.suite.results import OURS
from benchmarks.suite.tables import machines, timings

_OUR_COLOUR, _PEER_COLOUR, _FLOOR_COLOUR, _FAINT = "#3566d6", "#8d97a8", "#cfd4dd", "#5f6879"
_INCHES_A_BAR = 0.24
_MEASURES = (
    ("Wall time", lambda run: run["seconds"], "{:,.1f} s"),
    ("Cores busy", lambda run: run["cpu_seconds"] / run["seconds"], "{:.1f}"),
    ("Peak memory", lambda run: run["peak_mb"] / 1000, "{:.2f} GB"),
)


def draw_chart(results: Mapping[str, Any], path: Path) -> None:
    groups = timings(results)
    environment = next(iter(results["parts"].values()))["environment"]
    heights = [len(runs) + 0.2 for runs in groups.values()]
    inches = _INCHES_A_BAR * sum(heights) + 0.38 * len(groups) + 1
    figure = Figure(figsize=(10, inches), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.07)  # type: ignore[call-arg,union-attr]
    grid = figure.subplots(
        len(groups), 3, squeeze=False, width_ratios=[3, 1, 1.4], height_ratios=heights
    )
    for number, (row, (title, runs)) in enumerate(zip(grid, groups.items(), strict=True)):
        names = [run["name"] for run in runs]
        for column, (axes, (measure, value, spelling)) in enumerate(
            zip(row, _MEASURES, strict=True)
        ):
            values = [value(run) for run in runs]
            bars = axes.barh(range(len(runs)), values, 0.72, color=list(map(_colour, names)))
            axes.bar_label(bars, [spelling.format(v) for v in values], padding=4, fontsize=9)
            largest = max(values) if column != 1 else max(*values, environment["cores"])
            axes.set(xticks=[], xlim=(0, largest * (1.4 if column else 1.18) or 1))
            axes.set_ylim(len(runs) - 0.4, -0.6)
            axes.set_yticks(range(len(runs)), [""] * len(runs) if column else names, fontsize=9)
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
            if column == 0:
                axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
            elif number == 0:
                axes.set_title(measure, loc="left", fontsize=10, color=_FAINT)
    versions = environment["versions"]
    shown = ("python", "tfx", "duckdb", "polars", "whylogs", "xgboost-cpu", "xgboost")
    libraries = ", ".join(f"{name} {versions[name]}" for name in shown if name in versions)
    caption = (
        "Wall time of whole commands, start-up included; each group has its own scale. Memory is "
        "the process tree's. Rows are synthetic, in Criteo's shape, except the flights. "
        f"{'; '.join(machines(results))}; {libraries}."
    )
    figure.supxlabel(textwrap.fill(caption, 150), fontsize=8, color=_FAINT)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _colour(name: str) -> str:
    if name.startswith(OURS):
        return _OUR_COLOUR
    return _FLOOR_COLOUR if name.startswith(("floor", "import")) else _PEER_COLOUR
