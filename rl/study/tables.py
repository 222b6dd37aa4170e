"""The report's tables, and their text as Markdown, CSV and LaTeX."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rl.study import statistics
from rl.study.groups import Group
from rl.study.statistics import Estimate, estimate

Table = list[dict[str, Any]]
Ranges = dict[str, tuple[float, float]]

ALL_ENVS = "all (normalised)"


def _scores(group: Group) -> np.ndarray:
    return np.array([run.score for run in group.runs])


def score_ranges(groups: list[Group], given: Ranges) -> Ranges:
    """The scores that count as 0 and 1 in each env: by default, its worst and best run's."""
    by_env = itertools.groupby((group for group in groups if group.runs), lambda group: group.env)
    pooled = {env: np.concatenate([_scores(group) for group in own]) for env, own in by_env}
    return {env: (float(scores.min()), float(scores.max())) for env, scores in pooled.items()} | given


def _everywhere(groups: list[Group]) -> dict[str, list[Group]]:
    """The variants that have finished runs in every one of several envs."""
    envs, variants = {group.env for group in groups}, sorted({group.variant for group in groups})
    own = {variant: [g for g in groups if g.variant == variant and g.runs] for variant in variants}
    return {variant: each for variant, each in own.items() if len(each) == len(envs) > 1}


def results(groups: list[Group], ranges: Ranges) -> Table:
    def row(env: str, own: list[Group], scores: list[np.ndarray]) -> dict[str, Any]:
        def summary(statistic: Callable[..., Any]) -> Estimate:
            return estimate(statistic, scores) if len(scores[0]) else Estimate(math.nan, math.nan, math.nan)

        left_out = [f"{seed} ({why})" for group in own for seed, why in sorted(group.left_out.items())]
        return {
            "Env": env,
            "Variant": own[0].variant,
            "Runs": sum(map(len, scores)),
            "Mean": summary(statistics.mean),
            "IQM": summary(statistics.interquartile_mean),
            "Env steps": max((r.summary["env_steps"] for g in own for r in g.runs), default=0),
            "Seeds left out": ", ".join(left_out),
            "Overrides": "; ".join(group.command for group in own),
        }

    def normalised(group: Group) -> np.ndarray:
        low, high = ranges[group.env]
        return (_scores(group) - low) / (high - low) if high != low else np.ones(len(group.runs))

    table = [row(group.env, [group], [_scores(group)]) for group in groups]
    return table + [row(ALL_ENVS, own, list(map(normalised, own))) for own in _everywhere(groups).values()]


def outcomes(groups: list[Group]) -> Table:
    """The means of the further metrics in the runs' summaries, beside the return. Empty if there are none."""
    names = dict.fromkeys(
        key for g in groups for run in g.runs for key in run.summary if key.startswith("eval/")
    )

    def mean(group: Group, metric: str) -> Estimate:
        """Over fewer seeds than the row states, it would mislead."""
        values = [run.final(metric) for run in group.runs]
        return Estimate(*[math.nan] * 3) if None in values else estimate(statistics.mean, [np.array(values)])

    return [
        {"Env": group.env, "Variant": group.variant, "Runs": len(group.runs)}
        | {metric: mean(group, metric) for metric in ("eval/return", *names)}
        for group in groups
        if names and group.runs
    ]


def comparisons(groups: list[Group]) -> Table:
    by_env = itertools.groupby((group for group in groups if group.runs), lambda group: group.env)
    cases = [(env, [[group] for group in own]) for env, own in by_env]
    return [
        {
            "Env": env,
            "Variant": one[0].variant,
            "Against": other[0].variant,
            "P(beats)": estimate(
                statistics.probability_of_improvement, list(map(_scores, one + other)), 2000
            ),
        }
        for env, variants in [*cases, ("all", list(_everywhere(groups).values()))]
        for one, other in itertools.combinations(variants, 2)
    ]


def _text(cell: Any, escaped: Callable[[str, str], str], column: str) -> str:
    if not isinstance(cell, Estimate):
        return f"{cell:,}" if isinstance(cell, int) else escaped(cell, column)
    if math.isnan(cell.value):
        return ""
    size = np.nanmax(np.abs(cell))
    value, low, high = (f"{number:.{0 if size >= 1000 else 1 if size >= 10 else 2}f}" for number in cell)
    return escaped(value if math.isnan(cell.low) else f"{value} [{low}, {high}]", "number")


def _lines(table: Table, escaped: Callable[[str, str], str]) -> list[list[str]]:
    """The header and the rows, without a column that is empty."""
    columns = [column for column in table[0] if any(row[column] != "" for row in table)]
    return [
        [escaped(column, "header") if "/" in column else column for column in columns],
        *([_text(row[column], escaped, column) for column in columns] for row in table),
    ]


def markdown(table: Table) -> str:
    def escaped(text: str, column: str) -> str:
        if column == "Overrides":
            fence = "`` " if "`" in text else "`"
            return fence + text.replace("|", "\\|") + fence[::-1]
        return (
            text
            if column == "number"
            else re.sub(r"[\\`*|$<&~\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
        )

    header, *rows = _lines(table, escaped)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    c: f"\\text{name}{{}}"
    for c, name in zip(
        "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
    )
}


def latex(table: Table) -> str:
    """It needs booktabs. The overrides would not fit a page, so they follow each row as a comment."""

    def escaped(text: str, column: str) -> str:
        if column == "number":
            return f"${text}$".replace(" [", "\\;[")
        text = text.translate(str.maketrans(_LATEX)).replace("--", "-{}-")
        return f"{{}}{text}" if text.startswith(("[", "*")) else text  # They would belong to the \\ before.

    header, *rows = _lines([{k: v for k, v in row.items() if k != "Overrides"} for row in table], escaped)
    layout = "".join("l" if isinstance(table[0].get(column), str) else "r" for column in header)
    notes = [f" % {' '.join(row['Overrides'].splitlines())}" if "Overrides" in row else "" for row in table]
    body = [f"{' & '.join(cells)} \\\\{note}" for cells, note in zip(rows, notes, strict=True)]
    top = [f"\\begin{{tabular}}{{{layout}}}", "\\toprule", f"{' & '.join(header)} \\\\", "\\midrule"]
    return "\n".join([*top, *body, "\\bottomrule", "\\end{tabular}", ""])


def comma_separated(table: Table) -> str:
    def cells(row: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        for column, cell in row.items():
            if isinstance(cell, Estimate):
                for end, number in zip(("", " low", " high"), cell, strict=True):
                    yield column + end, "" if math.isnan(number) else float(number)
            else:  # A spreadsheet would run such text as a formula.
                formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
                yield column, f"'{cell}" if formula else cell

    rows, text = [dict(cells(row)) for row in table], io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
