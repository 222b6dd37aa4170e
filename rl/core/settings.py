"""The config's top-level keys, checked. conf/config.yaml explains them."""

from dataclasses import dataclass
from typing import Any

from rl.core import checks
from rl.core.errors import ArgumentError


@dataclass(frozen=True)
class Evaluation:
    every: int
    episodes: int
    num_envs: int | None
    max_steps: int
    process: bool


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

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Settings":
        evaluation, saving = config["eval"], config["checkpoint"]
        workers = checks.whole("num_workers", config["num_workers"], least=0)
        lag = checks.whole("policy_lag", config["policy_lag"], least=0)
        if lag > min(workers, 1):
            raise ArgumentError(f"policy_lag is {lag}. It may be 0, or 1 with num_workers of at least 1.")
        eval_envs, process = evaluation["num_envs"], evaluation["process"]
        apart = workers > 0 if process is None else checks.flag("eval.process", process)
        modes = ("auto", "false", "true", "cudagraphs")
        return cls(
            seed=checks.whole("seed", config["seed"], least=0),
            total_steps=checks.whole("total_steps", config["total_steps"]),
            device=str(config["device"]),
            threads=checks.whole("threads", config["threads"]),
            compile=checks.one_of("compile", str(config["compile"]).lower(), modes),
            num_workers=workers,
            policy_lag=lag,
            worker_timeout=checks.optional_positive("worker_timeout", config["worker_timeout"]),
            rank_timeout=checks.positive("rank_timeout", config.get("rank_timeout", 600)),
            check_env=checks.flag("check_env", config["check_env"]),
            clip_rewards=checks.flag("clip_rewards", config.get("clip_rewards", False)),
            log_every=checks.whole("log.every", config["log"]["every"]),
            eval=Evaluation(
                every=_interval("eval.every", evaluation["every"]),
                episodes=checks.whole("eval.episodes", evaluation["episodes"]),
                num_envs=None if eval_envs is None else checks.whole("eval.num_envs", eval_envs),
                max_steps=checks.whole("eval.max_steps", evaluation["max_steps"]),
                process=apart,
            ),
            checkpoint=Checkpointing(
                every=_interval("checkpoint.every", saving["every"]),
                keep=checks.whole("checkpoint.keep", saving["keep"]),
                buffer=checks.flag("checkpoint.buffer", saving["buffer"]),
            ),
        )


def _interval(name: str, value: Any) -> int:
    return 0 if value is None else checks.whole(name, value, least=0)
