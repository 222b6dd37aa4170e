"""Learning curves with 95% bands, one panel for each env."""

import itertools
import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rl.study import statistics
from rl.study.groups import Group
from rl.system.files import atomic

AXES = {"steps": ("env_steps", "Environment steps"), "time": ("train_seconds", "Training time (s)")}
_METRICS = {"eval/return": "Evaluation return", "train/return": "Training return"}
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe-Ito.
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
_MOST_POINTS = 200

Rows = list[dict[str, float]]


def curve(runs: list[Rows], axis: str, metric: str) -> tuple[np.ndarray, statistics.Estimate] | None:
    """The runs' mean over the range in which all have data. None if a run never logged the metric."""
    series = [np.array(sorted((row[axis], row[metric]) for row in rows if metric in row)) for rows in runs]
    if not all(map(len, series)):
        return None
    count = min(max(map(len, series)), _MOST_POINTS)
    start, end = max(points[0, 0] for points in series), min(points[-1, 0] for points in series)
    if count == 1 or start > end:
        grid = np.array([np.mean([points[-1, 0] for points in series])])
        values = np.array([[points[-1, 1] for points in series]])
    else:
        grid = np.linspace(start, end, count)
        values = np.stack([np.interp(grid, *points.T) for points in series], -1)
    return grid, statistics.mean([values])


@matplotlib.rc_context(_STYLE)
def figures(groups: list[Group], metric: str, lower_is_better: bool = False) -> dict[str, Figure]:
    """One figure for each of `AXES`."""
    groups = [group for group in groups if group.runs]
    rows = [[run.rows for run in group.runs] for group in groups]
    title = _METRICS.get(metric, metric) + " (lower is better)" * lower_is_better
    return {name: _figure(groups, rows, metric, title, *axis) for name, axis in AXES.items() if groups}


def _figure(
    groups: list[Group], rows: list[list[Rows]], metric: str, title: str, axis: str, label: str
) -> Figure:
    envs, variants = sorted({group.env for group in groups}), sorted({group.variant for group in groups})
    styles = dict(zip(variants, itertools.cycle(itertools.product(("-", "--", ":", "-."), _COLOURS))))
    columns = 2 if len(envs) == 4 else min(len(envs), 3)
    width = max(3.0 * columns, 4.0)
    across = max(min(len(variants), int(width / (0.5 + 0.07 * max(map(len, variants))))), 1)
    height = 2.4 * math.ceil(len(envs) / columns) + 0.2 * math.ceil(len(variants) / across) + 0.2
    figure, handles = Figure((width, height), layout="constrained"), {}
    for place, env in enumerate(envs):
        panel = figure.add_subplot(math.ceil(len(envs) / columns), columns, place + 1)
        panel.set(title=env, xlabel=label, ylabel="" if place % columns else title)
        panel.xaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if axis == "env_steps":
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        for group, runs in zip(groups, rows, strict=True):
            if group.env != env:
                continue
            if (found := curve(runs, axis, metric)) is None:
                continue
            (grid, band), (dashes, colour) = found, styles[group.variant]
            marker = "o" if len(grid) == 1 else None
            (handles[group.variant],) = panel.plot(
                grid, band.value, dashes, color=colour, lw=1.4, marker=marker
            )
            panel.fill_between(grid, band.low, band.high, color=colour, alpha=0.2, lw=4 if marker else 0)
        panel.set_xlim(left=0)
    names = sorted(handles)
    figure.legend(
        [handles[name] for name in names], names, loc="outside lower center", ncols=across, frameon=False
    )
    return figure


@matplotlib.rc_context(_STYLE)
def save(figure: Figure | None, stem: Path) -> None:
    """Writes a PNG and a PDF. With no figure, removes an earlier report's files, which would mislead."""
    for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        if figure is None:
            stem.with_suffix(f".{kind}").unlink(missing_ok=True)
            continue
        with atomic(stem.with_suffix(f".{kind}")) as file:
            figure.savefig(file, format=kind, dpi=200, metadata=metadata, bbox_inches="tight")
