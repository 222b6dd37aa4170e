"""The config's top-level keys, checked. conf/config.yaml explains them."""

from dataclasses import dataclass, field
from typing import Any

from rl.core import checks
from rl.core.errors import ArgumentError
from rl.core.outcomes import RATES, Sum, checked_keys, checked_sums, sum_names
from rl.core.score import Scoring

ENDLESS_STEPS = 10_000  # Where evaluation cuts off an env that has no time limit.


@dataclass(frozen=True)
class Evaluation:
    every: int
    episodes: int
    num_envs: int | None
    max_steps: int | None
    process: bool
    video: bool = False
    stochastic: bool = False
    envs: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpointing:
    every: int
    keep: int
    buffer: bool


@dataclass(frozen=True)
class Settings:
    seed: int
    total_steps: int
    device: str
    threads: int
    compile: str
    num_workers: int
    policy_lag: int
    worker_timeout: float | None
    rank_timeout: float
    check_env: bool
    clip_rewards: bool
    log_every: int
    eval: Evaluation
    checkpoint: Checkpointing
    log_info: tuple[str, ...] = ()
    precision: str = "fp32"
    team_reward: float = 0.0
    save_diff: bool = False
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)
    log_info_sum: tuple[str, ...] = ()
    score: Scoring = field(default_factory=Scoring)
    label: str | None = None
    dataset: str | None = None  # None too if `dataset_share` is 0.
    dataset_share: float | None = None
    dataset_strict: bool = True
    # What constructors draw from. It is `seed`, except that a fork keeps that of its first ancestor.
    first_seed: int = 0

    @property
    def offline(self) -> bool:
        """Whether the run has no training envs, so that its steps are updates."""
        return self.dataset is not None and self.dataset_share is None

    @property
    def outcome_keys(self) -> tuple[str, ...]:
        """What the envs report of each episode, besides success."""
        return (*self.log_info, *(Sum(sum_names(key)[0]) for key in self.log_info_sum))

    @property
    def outcomes(self) -> list[str]:
        """The metrics that follow a return on the console and in the summary, without `train/` or `eval/`."""
        names = [*RATES, *map(str, self.outcome_keys)]
        return names + [f"{env}/{name}" for env in self.eval.envs for name in ("return", *names)]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Settings":
        try:
            return cls._checked(config)
        except KeyError as error:
            raise ArgumentError(
                f"{error.args[0]} is needed, and was removed from the config. Leave it in."
            ) from None

    @classmethod
    def _checked(cls, config: dict[str, Any]) -> "Settings":
        evaluation, saving = config["eval"], config["checkpoint"]
        workers = checks.whole("num_workers", config["num_workers"], least=0)
        lag = checks.whole("policy_lag", config["policy_lag"], least=0)
        if lag > min(workers, 1):
            raise ArgumentError(f"policy_lag is {lag}. It may be 0, or 1 with num_workers of at least 1.")
        eval_envs, process, most = evaluation["num_envs"], evaluation["process"], evaluation["max_steps"]
        apart = workers > 0 if process is None else checks.flag("eval.process", process)
        for key in ("video", "envs") if evaluation["episodes"] == 0 else ():
            if evaluation[key]:
                raise ArgumentError(
                    f"eval.{key} needs evaluation, which eval.episodes=0 turns off. Leave one out."
                )
        dataset, share = config["dataset"], config["dataset_share"]
        if isinstance(dataset, (bool, list, dict)) or dataset == "":
            raise ArgumentError(f"dataset must be one folder or Minari id, not {dataset!r}.")
        if share is not None and checks.share("dataset_share", share) and dataset is None:
            raise ArgumentError("dataset_share needs a dataset. Give dataset=DIR, or leave it out.")
        modes = ("auto", "false", "true", "cudagraphs")
        return cls(
            seed=(seed := checks.whole("seed", config["seed"], least=0)),
            first_seed=seed,
            total_steps=checks.whole("total_steps", config["total_steps"]),
            device=str(config["device"]),
            threads=checks.whole("threads", config["threads"]),
            compile=checks.one_of("compile", str(config["compile"]).lower(), modes),
            precision=checks.one_of("precision", config["precision"], ("fp32", "tf32", "bf16")),
            num_workers=workers,
            policy_lag=lag,
            worker_timeout=checks.optional_positive("worker_timeout", config["worker_timeout"]),
            rank_timeout=checks.positive("rank_timeout", config["rank_timeout"]),
            check_env=checks.flag("check_env", config["check_env"]),
            clip_rewards=checks.flag("clip_rewards", config["clip_rewards"]),
            team_reward=checks.number("team_reward", config["team_reward"], 0, 1),
            save_diff=checks.flag("save_diff", config["save_diff"]),
            schedules=_schedules(config["schedules"]),
            dataset=None if dataset is None or share == 0 else str(dataset),
            dataset_share=share,
            dataset_strict=checks.flag("dataset_strict", config["dataset_strict"]),
            log_every=checks.whole("log.every", config["log"]["every"]),
            log_info=(log_info := checked_keys(config["log"]["info"])),
            log_info_sum=checked_sums(config["log"]["info_sum"], log_info),
            score=_score(config["score"], evaluation["episodes"] != 0),
            label=_label(config["label"]),
            eval=Evaluation(
                every=_interval("eval.every", evaluation["every"]),
                episodes=checks.whole("eval.episodes", evaluation["episodes"], least=0),
                num_envs=None if eval_envs is None else checks.whole("eval.num_envs", eval_envs),
                max_steps=None if most is None else checks.whole("eval.max_steps", most),
                process=apart,
                video=checks.flag("eval.video", evaluation["video"]),
                stochastic=checks.flag("eval.stochastic", evaluation["stochastic"]),
                envs=_further_envs(evaluation["envs"]),
            ),
            checkpoint=Checkpointing(
                every=_interval("checkpoint.every", saving["every"]),
                keep=checks.whole("checkpoint.keep", saving["keep"]),
                buffer=checks.flag("checkpoint.buffer", saving["buffer"]),
            ),
        )


def _score(keys: Any, is_evaluated: bool) -> Scoring:
    if not isinstance(keys, dict) or not str(keys["metric"]).startswith("eval/"):
        raise ArgumentError(
            "score.metric must name an evaluation's metric, as in score.metric=eval/cost_sum."
        )
    score = Scoring(keys["metric"], checks.flag("score.lower_is_better", keys["lower_is_better"]))
    if score != Scoring() and not is_evaluated:
        raise ArgumentError("score needs evaluation, which eval.episodes=0 turns off. Leave one out.")
    return score


def _label(value: Any) -> str | None:
    if value is not None and (isinstance(value, (list, dict)) or len(str(value).strip().splitlines()) != 1):
        raise ArgumentError(f"""label must be one line of text, as in label='"PPO (ours)"', not {value!r}.""")
    return None if value is None else str(value).strip()


def _further_envs(envs: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(envs, dict) or not all(isinstance(changes, dict) for changes in envs.values()):
        raise ArgumentError("eval.envs holds keys of env under a name, as in +eval.envs.heavy.kwargs.g=12.")
    return {str(name): changes for name, changes in envs.items()}


def _schedules(node: Any) -> dict[str, tuple[float, ...]]:
    """A key that is null has no schedule."""
    found = {}
    given: dict[Any, Any] = node if isinstance(node, dict) else {"KEY": []}
    for name, values in given.items():
        if isinstance(values, dict):
            raise ArgumentError(
                f"schedules.{name} is a section. Name a key of the agent alone, as in schedules.gamma."
            )
        if values is not None and not (isinstance(values, list) and values):
            raise ArgumentError(
                f"schedules.{name} must be a list of numbers, as in +schedules.{name}=[1.0,0.1]."
            )
        for value in values or ():
            checks.number(f"Each value of schedules.{name}", value)
        if values:
            found[str(name)] = tuple(values)
    return found


def _interval(name: str, value: Any) -> int:
    return 0 if value is None else checks.whole(name, value, least=0)
