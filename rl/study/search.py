"""`hydra/sweeper=optuna`: a search whose trials are scored over several seeds."""

import logging
import statistics
import warnings
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from rl.config.keys import is_free, key_of
from rl.config.limits import MOST_JOBS, refuse_past
from rl.config.nodes import GROUPS, SAVED_RUN, leaves
from rl.config.secrets import scrubbed_text
from rl.core import checks
from rl.core.errors import ArgumentError, ConfigError, TrainingError, needs_extra, suggestion
from rl.core.numbers import shown
from rl.core.seeding import Role, derived_seed
from rl.runs.folder import final_value, read_rows, read_summary
from rl.runs.migrations import migrate_study
from rl.runs.past_run import PastRun
from rl.study.grid import show, values_of
from rl.study.sweep import Outcome, Sweep
from rl.system.files import write_text

with needs_extra("hydra/sweeper=optuna", "sweep"):
    import optuna
    import sqlalchemy
    from optuna import distributions
    from optuna.trial import TrialState

log = logging.getLogger(__name__)


@dataclass
class Settings:
    """conf/hydra/sweeper/optuna.yaml explains these keys."""

    n_trials: int
    n_jobs: int
    seeds: list[int]
    fresh_seeds: list[int]
    sampler: str
    sampler_seed: int
    startup_trials: int
    prune: bool
    metric: Any = None  # `follow` fills these two in.
    direction: Any = None

    def __post_init__(self) -> None:
        for name, least in (("n_trials", 1), ("n_jobs", 1), ("sampler_seed", 0), ("startup_trials", 0)):
            setattr(self, name, checks.whole(f"hydra.sweeper.{name}", getattr(self, name), least))
        for name in ("seeds", "fresh_seeds"):
            if not OmegaConf.is_list(seeds := getattr(self, name)) or not seeds:
                raise ArgumentError(f"hydra.sweeper.{name} must be a list such as [0,1,2], not {seeds!r}.")
            setattr(self, name, [checks.whole(f"hydra.sweeper.{name}", seed, least=0) for seed in seeds])
        if len({*self.seeds, *self.fresh_seeds}) < len(self.seeds + self.fresh_seeds):
            raise ArgumentError(
                "hydra.sweeper.seeds and fresh_seeds must all differ, or the winner's score is unfair."
            )
        refuse_past("hydra.sweeper.n_trials", self.n_trials, MOST_JOBS)
        checks.one_of("hydra.sweeper.sampler", self.sampler, ("tpe", "random"))
        checks.one_of("hydra.sweeper.direction", self.direction or "maximize", ("maximize", "minimize"))
        checks.flag("hydra.sweeper.prune", self.prune)

    def follow(self, score: Any) -> None:
        """Takes the metric and the direction from the runs' `score`, unless the sweeper was given its own."""
        self.metric = str(self.metric or score.metric)
        lower = self.metric == score.metric and checks.flag("score.lower_is_better", score.lower_is_better)
        if lower and self.direction == "maximize":
            raise ConfigError("hydra.sweeper.direction=maximize contradicts score.lower_is_better. Drop one.")
        self.direction = self.direction or ("minimize" if lower else "maximize")


def run_search(sweep: Sweep, overrides: list[Any], settings: Settings) -> None:
    if any(override.key_or_group == "seed" for override in overrides):
        raise ConfigError("A search sets the seed itself. Use hydra.sweeper.seeds=[...] instead of seed=.")
    space = {o.get_key_element(): _distribution(o) for o in overrides if o.is_sweep_override()}
    fixed = [
        f"{o.get_key_element()}={o.get_value_element_as_str()}"
        for o in overrides
        if not o.is_sweep_override()
    ]
    if not space:
        raise ConfigError("There is nothing to search. Add a range, such as agent.gamma='interval(0.9,1)'.")
    config = sweep.composed([*fixed, *(f"{key}={getattr(d, 'choices', [1])[0]}" for key, d in space.items())])
    if config.fork:  # The parent's config applies, and not today's files.
        parent, typed = PastRun(config.fork).saved(), {*map(key_of, fixed)}
        for key in {"score.metric", "score.lower_is_better", "eval.episodes"} - typed:
            OmegaConf.update(config, key, leaves(parent)[key])
    settings.follow(config.score)
    if config.eval.episodes == 0 and settings.metric.startswith("eval/"):
        raise ConfigError(
            f"The search scores trials by {settings.metric}, and eval.episodes=0 turns evaluation off. "
            "Leave that out, or add hydra.sweeper.metric=train/return."
        )

    def job(trial: Any, seed: int) -> list[str]:
        return [*fixed, *(f"{key}={value}" for key, value in trial.params.items()), f"seed={seed}"]

    # A batch trains all seeds at once, which leaves nothing to prune.
    stages = [settings.seeds] if sweep.is_batched else [[seed] for seed in settings.seeds]
    settings.prune = settings.prune and not sweep.is_batched
    with sweep.opened():
        study = _study(sweep, space, fixed, settings)
        while trials := _next_trials(study, space, settings):
            scores: dict[int, list[float]] = {trial.number: [] for trial in trials}
            for seeds in stages:
                runs = [(trial, seed) for seed in seeds for trial in trials]
                names = [f"trials/{trial.number}/seed{seed}" for trial, seed in runs]
                outcomes = sweep.run([job(*run) for run in runs], names) if runs else []
                for (trial, _), outcome in zip(runs, outcomes, strict=True):
                    scored = _scored(outcome, settings.metric)
                    if trial in trials and not _goes_on(trial, scored, scores[trial.number], settings):
                        trials.remove(trial)
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise TrainingError(
                f"No trial finished. The last one failed so: {study.trials[-1].user_attrs['error']}"
            )
        best = study.best_trial
        names = [f"winner/trial{best.number}/seed{seed}" for seed in settings.fresh_seeds]
        outcomes = sweep.run([job(best, seed) for seed in settings.fresh_seeds], names)
        _conclude(sweep, best, [_scored(outcome, settings.metric) for outcome in outcomes], settings)


def _scored(outcome: Outcome, metric: str) -> Outcome:
    """The outcome, with the final value of `metric` as its score."""
    if outcome.problem:
        return outcome
    if (score := final_value(outcome.folder, read_summary(outcome.folder), metric)) is None:
        logged = {key for row in read_rows(outcome.folder) for key in row}
        raise ConfigError(
            f"The search's metric is {metric}, and {outcome.folder} ended without it. "
            f"{suggestion(metric, logged)}"
        )
    return outcome._replace(score=score)


def _distribution(override: Any) -> distributions.BaseDistribution:
    if not override.is_interval_sweep():
        # The choices are text, so that they can be lists or group names as well as numbers.
        return distributions.CategoricalDistribution(values_of(override))
    interval = override.value()
    whole = isinstance(interval.start, int) and isinstance(interval.end, int)
    try:
        kind: Any = distributions.IntDistribution if whole else distributions.FloatDistribution
        return kind(interval.start, interval.end, log="log" in interval.tags)
    except ValueError as error:
        raise ConfigError(f"{override.input_line} is no range to search: {error}") from None


def _study(sweep: Sweep, space: dict[str, Any], fixed: list[str], settings: Settings) -> optuna.Study:
    """Creates or loads the study. A stored study must have the same ranges, overrides, seeds and goal."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    url = sqlalchemy.URL.create("sqlite", database=str(sweep.path / "study.db")).render_as_string()
    study = optuna.create_study(
        storage=url, study_name="search", direction=settings.direction, load_if_exists=True
    )
    searched = {key: distributions.distribution_to_json(values) for key, values in space.items()}
    bound = sorted(scrubbed_text(o) for o in fixed if not is_free(o))
    stored = migrate_study(study.user_attrs)
    goals = [settings.direction, settings.metric]
    for name, now in (
        ("ranges", searched),
        ("overrides", bound),
        ("seeds", settings.seeds),
        ("goals", goals),
    ):
        if study.trials and (before := stored[name]) != now:
            raise ConfigError(
                f"The study in {sweep.path} has other {name}, so new trials would not compare: "
                f"{before}. Give the same, or another hydra.sweep.dir."
            )
        study.set_user_attr(name, now)
    return study


def _next_trials(study: optuna.Study, space: dict[str, Any], settings: Settings) -> list[optuna.Trial]:
    """The trials that were interrupted, or else new trials."""
    trials = [reopened(study, trial) for trial in study.get_trials(states=[TrialState.RUNNING])]
    trials = trials or [
        study.ask() for _ in range(min(settings.n_jobs, settings.n_trials - len(study.trials)))
    ]
    for trial in trials:
        proposal = _proposal(study, space, settings, trial.number) | trial.params
        study.sampler = optuna.samplers.PartialFixedSampler(proposal, optuna.samplers.RandomSampler())
        for key, values in space.items():
            if isinstance(values, distributions.CategoricalDistribution):
                trial.suggest_categorical(key, values.choices)
            else:
                whole = isinstance(values, distributions.IntDistribution)
                (trial.suggest_int if whole else trial.suggest_float)(
                    key, values.low, values.high, log=values.log
                )
    return trials


def reopened(study: optuna.Study, trial: optuna.trial.FrozenTrial) -> optuna.Trial:
    """Optuna has no public way to go on with a trial that another process began."""
    return optuna.Trial(study, trial._trial_id)


def _proposal(study: optuna.Study, space: dict[str, Any], settings: Settings, number: int) -> dict[str, Any]:
    """Samples a trial's values from a copy of the study in which crashed trials rank last.

    TPE ignores failed trials, so it would take their region for unexplored and keep returning there.
    """
    # Each trial has a separate seed, so a continued study samples what an uninterrupted one would.
    seed = derived_seed(settings.sampler_seed, Role.SEARCH, number)
    startup = settings.startup_trials if settings.sampler == "tpe" else settings.n_trials
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup)
    copy = optuna.create_study(direction=settings.direction, sampler=sampler)
    for trial in study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL]):
        if trial.state is TrialState.FAIL:
            trial.state, trial.intermediate_values = TrialState.PRUNED, {}
        copy.add_trial(trial)
    return copy.ask(space).params


def _goes_on(trial: optuna.Trial, outcome: Outcome, scores: list[float], settings: Settings) -> bool:
    """Reports one seed's result to the study, and returns whether the trial should run its next seed."""
    study, about = trial.study, " ".join(f"{key}={value}" for key, value in trial.params.items())
    if outcome.score is None:
        trial.set_user_attr("error", outcome.problem)
        study.tell(trial, state=TrialState.FAIL)
        log.info("Trial %d crashed (%s): %s", trial.number, about, str(outcome.problem).splitlines()[0])
        return False
    scores.append(outcome.score)
    mean, complete = statistics.fmean(scores), len(scores) == len(settings.seeds)
    if len(scores) not in study.trials[trial.number].intermediate_values:
        trial.report(mean, len(scores))
    if not complete and not (settings.prune and _is_below_median(study, mean, len(scores), settings)):
        return True
    study.tell(trial, mean if complete else None, TrialState.COMPLETE if complete else TrialState.PRUNED)
    log.info(
        "Trial %d %s %s (%s)", trial.number, "scored" if complete else "was pruned at", shown(mean), about
    )
    return False


def _is_below_median(study: optuna.Study, mean: float, seeds: int, settings: Settings) -> bool:
    """Whether a mean over the first `seeds` seeds is worse than the completed trials' median over them.

    Optuna's `MedianPruner` uses a trial's best value so far, so one lucky seed would carry a trial to the
    end.
    """
    others = [trial.intermediate_values[seeds] for trial in study.get_trials(states=[TrialState.COMPLETE])]
    if len(others) < max(settings.startup_trials, 1):
        return False
    median = statistics.median(others)
    return mean < median if settings.direction == "maximize" else mean > median


def _conclude(
    sweep: Sweep, best: optuna.trial.FrozenTrial, outcomes: list[Outcome], settings: Settings
) -> None:
    """Writes the best trial's whole config as an experiment file, which later presets cannot change."""
    show(outcomes)
    scores = [outcome.score for outcome in outcomes if outcome.score is not None]
    past = PastRun(sweep.path / f"trials/{best.number}/seed{settings.seeds[0]}")
    choices = [{f"override /{group}": past.record["choices"][group]} for group in GROUPS if group != "logger"]
    pinned = {k: v for k, v in past.saved().items() if k not in ("seed", "logger", "preset", *SAVED_RUN)}
    fresh = (
        f"{shown(statistics.fmean(scores))} on {len(scores)} fresh seeds"
        if scores
        else "no fresh seed finished"
    )
    verdict = f"Trial {best.number} won: {shown(best.values[0])} on the search's seeds, and {fresh}."
    (folder := sweep.path / "experiment").mkdir(exist_ok=True)
    text = OmegaConf.to_yaml({"defaults": choices} | pinned)
    write_text(folder / "best.yaml", f"# @package _global_\n# {verdict}\n{text}")
    log.info("%s Its config is %s", verdict, folder / "best.yaml")
    if "forked_from" in past.record:  # That config would train from scratch.
        log.info("To fork it again: python train.py repeat=%s seed=SEED", past.path)
    elif folders := past.record["import_paths"][:-1]:
        log.info("To train it, copy that to %s/experiment/ and add experiment=best.", folders[0])
    else:
        log.info("To train it: python train.py --config-dir %s experiment=best", sweep.path)
    if failed := [outcome for outcome in outcomes if outcome.problem]:
        raise TrainingError(f"The winner failed on {len(failed)} of its fresh seeds: {failed[0].problem}")
