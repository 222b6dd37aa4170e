"""Turn run folders into tables and learning curves."""

import argparse
import itertools
import math
from pathlib import Path

from rl.config.errors import plain_errors
from rl.core.errors import ConfigError, needs_extra, suggestion
from rl.study.groups import Group
from rl.study.runs import grouped
from rl.study.steps import choose_steps
from rl.system.files import write_error, write_text


def _given_ranges(texts: list[str], envs: set[str]) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for text in texts:
        env, _, ends = text.rpartition("=")
        try:
            low, high = map(float, ends.split(":"))
        except ValueError:
            low = high = 0.0
        if not (math.isfinite(high - low) and low < high):
            raise ConfigError(f"--normalize takes ENV=LOW:HIGH with LOW below HIGH, not {text}.")
        if env not in envs:
            raise ConfigError(
                f"--normalize names {env}, which is no env of these runs. {suggestion(env, envs)}"
            )
        if ranges.setdefault(env, (low, high)) != (low, high):
            raise ConfigError(f"--normalize gives {env} two ranges. Keep one.")
    return ranges


def _measure(groups: list[Group], metric: str, step: str | None) -> None:
    """Leaves out the runs that lack the metric, and chooses the step at which the others are compared."""
    if step not in (None, "final") and not (str(step).isdecimal() and int(str(step))):
        raise ConfigError(f"--step takes an env step, such as 50000, or final; not {step}.")
    runs = [run for group in groups for run in group.runs]
    if runs and metric not in (logged := {key for run in runs for row in run.rows for key in row}):
        raise ConfigError(f"No run has logged {metric}. {suggestion(metric, logged)}")
    for group in groups:
        group.leave_out([run for run in group.runs if run.value(metric) is None], f"no {metric}")
    for _, in_env in itertools.groupby(groups if step != "final" else (), lambda group: group.env):
        choose_steps(list(in_env), metric, int(step) if step else None)


def _ranking(groups: list[Group], metric: str | None, lower_is_better: bool | None) -> tuple[str, bool]:
    """The metric and its direction. Whichever is not given comes from the runs' `score`."""
    runs = [run for group in groups for run in group.runs]
    scored = sorted({run.scoring.metric for run in runs if run.is_evaluated})
    if metric is None and len(scored) > 1:
        raise ConfigError(f"These runs differ in score.metric: {', '.join(scored)}. Choose with --metric.")
    metric = metric or (scored[0] if scored else "train/return" if runs else "eval/return")
    directions = {run.scoring.lower_is_better for run in runs if run.scoring.metric == metric}
    if lower_is_better is None and len(directions) > 1:
        raise ConfigError(
            "These runs differ in score.lower_is_better. Give --lower-is-better or --no-lower-is-better."
        )
    return metric, any(directions) if lower_is_better is None else lower_is_better


def _report(options: argparse.Namespace) -> None:
    with needs_extra("rl.report", "report"):
        from rl.study import figures, tables

    groups = grouped(options.folders, options.pool)
    metric, lower_is_better = _ranking(groups, options.metric, options.lower_is_better)
    given = _given_ranges(options.normalize, {group.env for group in groups})
    _measure(groups, metric, options.step)
    drawn = figures.figures(groups, metric, lower_is_better)
    ranges = tables.score_ranges(groups, metric, given)
    made = {
        "table": tables.results(groups, metric, ranges),
        "comparisons": tables.comparisons(groups, metric, lower_is_better),
        "metrics": tables.outcomes(groups),
    }
    across = any(row["Env"] == tables.ALL_ENVS for row in made["table"])
    if given and not across:
        raise ConfigError(
            "--normalize is for rows across envs, and no variant has runs in each of several. Leave it out."
        )
    if metric != "eval/return":
        made |= {name: [{"Metric": metric} | row for row in made[name]] for name in ("table", "comparisons")}
    output = options.output or options.folders[0] / "report"
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(output, error) from error
    for name, table in made.items():
        for suffix, text in (("md", tables.markdown), ("csv", tables.comma_separated), ("tex", tables.latex)):
            if table:
                write_text(output / f"{name}.{suffix}", text(table))
            else:  # An earlier report's table would be mistaken for this report's.
                (output / f"{name}.{suffix}").unlink(missing_ok=True)
    for name in figures.AXES:
        figures.save(drawn.get(name), output / name)
    print(*(tables.markdown(table) for table in made.values() if table), sep="\n")
    if across:
        print("Normalised by", ", ".join(f"{env}={low:g}:{high:g}" for env, (low, high) in ranges.items()))
    what = "Evaluation returns" if metric == "eval/return" else f"Values of {metric}"
    print(f"{what}{', where lower is better' * lower_is_better}, with 95% intervals.", end=" ")
    print(f"Tables and figures: {output}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m rl.report", description=__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder with runs in it"
    )
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="default: report, in the first DIR")
    parser.add_argument(
        "--metric",
        help="what the tables and curves show; default: score.metric, or train/return with evaluation off",
    )
    parser.add_argument(
        "--normalize",
        action="append",
        default=[],
        metavar="ENV=LOW:HIGH",
        help="the scores that count as 0 and 1 across envs; default: the env's lowest and highest run",
    )
    parser.add_argument(
        "--lower-is-better",
        action=argparse.BooleanOptionalAction,
        help="the metric is a cost; default: as the runs' score says",
    )
    parser.add_argument(
        "--step",
        help="the env step to compare at, or final for each run's own end; default: the last that all share",
    )
    parser.add_argument(
        "--pool",
        action="append",
        default=[],
        metavar="WHAT",
        help="let runs that differ in this share a row: code, folder, a config key or a given object's part",
    )
    with plain_errors():
        _report(parser.parse_intermixed_args())


if __name__ == "__main__":
    main()
