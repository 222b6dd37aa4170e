"""The report's tables, and their text as Markdown, CSV and LaTeX."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rl.core.outcomes import CUT_EPISODES
from rl.study import statistics
from rl.study.commands import command
from rl.study.groups import EXTENDED, Group
from rl.study.statistics import Estimate

Table = list[dict[str, Any]]
Ranges = dict[str, tuple[float, float]]

ALL_ENVS = "all (normalised)"
_MOST_DIGITS = 7  # The precision of a float32.


def _scores(group: Group, metric: str) -> np.ndarray:
    return np.array([run.value(metric) for run in group.runs])


def score_ranges(groups: list[Group], metric: str, given: Ranges) -> Ranges:
    """The scores that count as 0 and 1 in each env: by default, its lowest and highest run's."""
    by_env = itertools.groupby((group for group in groups if group.runs), lambda group: group.env)
    pooled = {env: np.concatenate([_scores(group, metric) for group in in_env]) for env, in_env in by_env}
    return {env: (float(scores.min()), float(scores.max())) for env, scores in pooled.items()} | given


def _in_every_env(groups: list[Group]) -> dict[str, list[Group]]:
    """The variants that have finished runs in every one of several envs."""
    envs, variants = {group.env for group in groups}, sorted({group.variant for group in groups})
    by_variant = {variant: [g for g in groups if g.variant == variant and g.runs] for variant in variants}
    return {variant: each for variant, each in by_variant.items() if len(each) == len(envs) > 1}


def results(groups: list[Group], metric: str, ranges: Ranges) -> Table:
    commands = {id(group): command(group) for group in groups}

    def row(env: str, members: list[Group], scores: list[np.ndarray]) -> dict[str, Any]:
        left_out = [f"{seed} ({why})" for group in members for seed, why in sorted(group.left_out.items())]
        return {
            "Env": env,
            "Variant": members[0].variant,
            "Runs": sum(map(len, scores)),
            "Mean": statistics.mean(scores) if len(scores[0]) else Estimate(math.nan),
            "IQM": statistics.interquartile_mean(scores) if len(scores[0]) else Estimate(math.nan),
            "Env steps": max((r.step or r.summary["env_steps"] for g in members for r in g.runs), default=0),
            "Seeds left out": ", ".join(left_out),
            "Notes": "; ".join(dict.fromkeys(note for group in members for note in _notes(group))),
            "Overrides": "; ".join(commands[id(group)] for group in members),
        }

    def normalised(group: Group) -> np.ndarray:
        low, high = ranges[group.env]
        return (_scores(group, metric) - low) / (high - low) if high != low else np.ones(len(group.runs))

    table = [row(group.env, [group], [_scores(group, metric)]) for group in groups]
    table += [
        row(ALL_ENVS, members, list(map(normalised, members))) for members in _in_every_env(groups).values()
    ]
    noted = any(row["Notes"] for row in table)
    return [{column: cell for column, cell in row.items() if noted or column != "Notes"} for row in table]


def _notes(group: Group) -> Iterable[str]:
    """Caveats that the row's numbers and overrides do not show."""
    if (run := group.example) is None:
        return
    if pooled := group.differences(group):
        yield f"pooled over {', '.join(pooled)}"
    if run.has_objects:
        yield "needs the objects that rl.fit was given"
    if (ranks := run.traits["ranks"]) > 1:
        yield f"each seed under torchrun with {ranks} ranks"
    if EXTENDED in run.traits:
        yield f"resumed from total_steps={run.traits[EXTENDED]}"
    if 0 < (roots := len({each.seeds[0] for each in group.runs})) < len(group.runs) and run.forks:
        yield f"forks of {roots} independent run{'s' * (roots > 1)}, so the intervals are too narrow"
    if any(run.value(f"eval/{CUT_EPISODES}") for run in group.runs):
        yield "eval.max_steps cut episodes off"
    if inexact := [str(run.seed) for run in group.runs if run.summary.get("exact") is False]:
        yield f"inexact resume of seed {', '.join(inexact)}"


def outcomes(groups: list[Group]) -> Table:
    """The means of the other `eval/` metrics in the runs' summaries, beside the return. May be empty."""
    names = dict.fromkeys(
        key for g in groups for run in g.runs for key in run.summary if key.startswith("eval/")
    )

    def mean(group: Group, metric: str) -> Estimate:
        """Blank unless every run has the metric, since a mean over fewer seeds would mislead."""
        values = [run.value(metric) for run in group.runs]
        return Estimate(math.nan) if None in values else statistics.mean([np.array(values)])

    return [
        {"Env": group.env, "Variant": group.variant, "Runs": len(group.runs)}
        | {metric: mean(group, metric) for metric in ("eval/return", *names)}
        for group in groups
        if names and group.runs
    ]


def comparisons(groups: list[Group], metric: str, lower_is_better: bool) -> Table:
    def merits(members: list[Group]) -> list[np.ndarray]:
        return [_scores(group, metric) * (-1 if lower_is_better else 1) for group in members]

    by_env = itertools.groupby((group for group in groups if group.runs), lambda group: group.env)
    cases = [(env, [[group] for group in members]) for env, members in by_env]
    return [
        {
            "Env": env,
            "Variant": one[0].variant,
            "Against": other[0].variant,
            "P(beats)": statistics.probability_of_improvement(merits(one), merits(other)),
        }
        for env, variants in [*cases, ("all", list(_in_every_env(groups).values()))]
        for one, other in itertools.combinations(variants, 2)
    ]


def _numbers(cell: Estimate, others: list[float]) -> list[str]:
    """The value and its interval as text.

    Numbers get three digits, or more if needed to show the interval's width or to tell the value from
    `others`.
    """
    numbers = [float(number) for number in cell if not math.isnan(number)]
    if not (size := abs(numbers[0]) or max(map(abs, numbers))):
        return ["0"]
    gaps = [abs(other - numbers[0]) for other in others]
    half_width = max(abs(end - numbers[0]) for end in numbers)  # A probability may lie at one end.
    finest = min(filter(None, [size / 100, half_width / 10, *gaps]))
    top = math.floor(math.log10(max(map(abs, numbers))))
    last = max(math.floor(math.log10(finest)), top + 1 - _MOST_DIGITS)
    if top < -4:
        return [f"{number / 10**top:.{top - last}f}e{top}" for number in numbers]
    return [f"{number:.{max(-last, 0)}f}" for number in numbers]


def _text(table: Table, row: dict[str, Any], column: str, escaped: Callable[[str, str], str]) -> str:
    if not isinstance(cell := row[column], Estimate):
        return f"{cell:,}" if isinstance(cell, int) else escaped(cell, column)
    if math.isnan(cell.value):
        return ""
    others = [float(other[column].value) for other in table if other["Env"] == row["Env"]]
    value, *ends = _numbers(cell, [other for other in others if not math.isnan(other)])
    return escaped(f"{value} [{', '.join(ends)}]" if ends else value, "number")


def _lines(table: Table, escaped: Callable[[str, str], str]) -> list[list[str]]:
    """The header and the rows as text, without the empty columns."""
    columns = [column for column in table[0] if any(row[column] != "" for row in table)]
    return [
        [escaped(column, "header") if "/" in column else column for column in columns],
        *([_text(table, row, column, escaped) for column in columns] for row in table),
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
    """A booktabs table. The overrides would not fit on a page, so they follow each row as a comment."""

    def escaped(text: str, column: str) -> str:
        if column == "number":
            return re.sub(r"e(-\d+)", r"\\cdot10^{\1}", f"${text}$").replace(" [", "\\;[")
        text = text.translate(str.maketrans(_LATEX)).replace("--", "-{}-")
        return f"{{}}{text}" if text.startswith(("[", "*")) else text  # Or the \\ before would take them.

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
