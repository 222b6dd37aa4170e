"""Turn run folders into tables and learning curves."""

import argparse
import math
from pathlib import Path

from rl.config.errors import plain_errors
from rl.core.errors import ConfigError, needs_extra, suggestion
from rl.study.runs import grouped
from rl.system.files import write_error, write_text


def _given_ranges(texts: list[str], envs: set[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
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
        ranges[env] = (low, high)
    return ranges


def _report(options: argparse.Namespace) -> None:
    with needs_extra("rl.report", "report"):
        from rl.study import figures, tables

    groups = grouped(options.folders)
    drawn, outcomes = figures.figures(groups, options.metric), tables.outcomes(groups)
    for group in groups:
        group.score_by(options.metric)
    ranges = tables.score_ranges(groups, _given_ranges(options.normalize, {group.env for group in groups}))
    made = {
        "table": tables.results(groups, ranges),
        "comparisons": tables.comparisons(groups),
        "metrics": outcomes,
    }
    if options.metric != "eval/return":
        made |= {
            name: [{"Metric": options.metric} | row for row in made[name]]
            for name in ("table", "comparisons")
        }
    output = options.output or options.folders[0] / "report"
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(output, error) from error
    for name, table in made.items():
        for suffix, text in (("md", tables.markdown), ("csv", tables.comma_separated), ("tex", tables.latex)):
            if table:
                write_text(output / f"{name}.{suffix}", text(table))
            else:  # An earlier report's would pass for this one's.
                (output / f"{name}.{suffix}").unlink(missing_ok=True)
    for name, figure in drawn.items():
        figures.save(figure, output / name)
    print(*(tables.markdown(table) for table in made.values() if table), sep="\n")
    if any(row["Env"] == tables.ALL_ENVS for row in made["table"]):
        print("Normalised by", ", ".join(f"{env}={low:g}:{high:g}" for env, (low, high) in ranges.items()))
    what = "evaluation returns" if options.metric == "eval/return" else f"values of {options.metric}"
    print(f"Final {what}, with 95% bootstrap intervals. Tables and figures: {output}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m rl.report", description=__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder with runs in it"
    )
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="default: report, in the first DIR")
    parser.add_argument(
        "--metric", default="eval/return", help="what the tables and curves show; default: eval/return"
    )
    parser.add_argument(
        "--normalize",
        action="append",
        default=[],
        metavar="ENV=LOW:HIGH",
        help="the scores that count as 0 and 1 across envs; default: the env's worst and best run",
    )
    with plain_errors():
        _report(parser.parse_args())


if __name__ == "__main__":
    main()
