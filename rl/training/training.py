"""A run's parts together: logging, saving and restoring them, and the summary."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from rl.accel.compile import Accelerator
from rl.core.agent import Agent, Buffer
from rl.core.errors import ManyfoldError, TrainingError
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seed
from rl.core.settings import Settings
from rl.loggers import Logger
from rl.loggers.terminal import Terminal
from rl.runs.checkpoints import Checkpoints
from rl.runs.folder import RunFolder
from rl.system import distributed, ranks
from rl.system.resources import parallel_jobs
from rl.system.signals import StopRequest
from rl.training.collector import Source
from rl.training.evaluator import Evaluator, Score
from rl.training.tally import Tally

log = logging.getLogger(__name__)


@dataclass
class Training:
    settings: Settings
    source: Source
    agent: Agent
    buffer: Buffer
    evaluator: Evaluator
    wrap: Accelerator
    folder: RunFolder
    logger: Logger
    blueprint: dict[str, Any]  # How to build the agent again; goes into every checkpoint.

    def __post_init__(self) -> None:
        self.tally = Tally(self.source.spec.agents)
        self.terminal = Terminal(
            self.settings.total_steps, self.folder.path.name if parallel_jobs() > 1 else None
        )
        self._checkpoints = Checkpoints(self.folder.path)
        self._scored: dict[str, dict[str, float] | None] = {"last": None, "best": None}
        self._exact = True
        self._compiled_before = 0.0

    def prepare(self, saved: dict[str, Any] | None) -> None:
        """Start the envs, from a checkpoint's parts if given. This changes no file."""
        if saved is not None:
            self.agent.load_state_dict(saved["agent"])
            if saved["buffer"] is not None:
                self.buffer.load_state_dict(saved["buffer"])
        elif ranks.count() > 1:  # The same first weights, and from then on draws of its own.
            for parameter in self.agent.parameters():
                parameter.data.copy_(distributed.broadcast(parameter.data))
            if ranks.rank():
                torch.manual_seed(derived_seed(self.settings.seed, Role.LEARNER, ranks.rank()))
        self.agent.accelerate(self.wrap)
        self.buffer.accelerate(self.wrap)
        policy, steps = self.agent.policy, self.agent.needs.rollout_steps
        self._envs_lost = self.source.start(policy, steps, self.wrap, saved and saved["source"])

    def begin(self, saved: dict[str, Any] | None) -> None:
        self.tally = Tally(self.source.spec.agents)
        if saved is None:
            self.save()  # So that even a run which fails at once can be opened and resumed.
        else:
            self._restore(saved)
        self.write_summary("running")
        if not ranks.rank():
            self.terminal.begin(self.tally.env_steps)

    def _restore(self, saved: dict[str, Any]) -> None:
        state = saved["run"]
        self.tally.load_state_dict(state["tally"])
        self._scored, self._compiled_before = state["scored"], self.tally.times["compiling"]
        self.evaluator.waiting.extend(Score(*score) for score in state["unscored"])
        torch.set_rng_state(state["random"])
        if state["cuda_random"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda_random"])
        self._checkpoints.roll_back(self.tally.env_steps)
        self.folder.cut_metrics(state["metrics_size"])
        if saved["best"] is not None:
            self._save_best(saved["best"])
        lost = list(self._envs_lost)
        if saved["buffer"] is None:
            lost.append("the buffer was not saved and starts empty")
        for name, before in saved["blueprint"]["numerics"].items():
            if before != (now := self.blueprint["numerics"][name]):
                lost.append(f"{name} was {before} and is now {now}")
        self._exact = state["exact"] and not lost
        log.info("Resuming at env step %d.", self.tally.env_steps)
        if lost:
            log.warning("The resume is not exact: %s.", "; ".join(lost))

    def log(self, row: dict[str, float] | None = None) -> None:
        self.tally.times["compiling"] = self._compiled_before + self.wrap.seconds
        row = row or self.tally.row()
        if not ranks.rank():
            self.folder.log(row)
            self.terminal.log(row)
            self.logger.log(row)

    def evaluate(self) -> None:
        if not ranks.rank():
            self.evaluator.submit(self.agent.policy, self.tally.stamp())

    def take_scores(self, stop: StopRequest, wait: bool = False) -> None:
        """A stop signal ends the wait; the weights that are not scored yet go into the checkpoint."""
        if not self.evaluator.waiting:
            return
        try:
            with self._timed("evaluating"):
                for row, weights in self.evaluator.scores(wait, stop.requested):
                    self.log(row)
                    best, self._scored["last"] = self._scored["best"], row
                    if best is None or row["eval/return"] > best["eval/return"]:
                        self._scored["best"] = row
                        self._save_best(weights)
        except ManyfoldError:
            with contextlib.suppress(ManyfoldError):  # A failed evaluation must not cost the training.
                if ranks.count() == 1:  # The other ranks are not saving now.
                    self.save()
            raise

    def _save_best(self, weights: Tensors) -> None:
        assert self._scored["best"] is not None
        self._best_weights = weights
        blueprint = self.blueprint | {"env_steps": self._scored["best"]["env_steps"]}
        self._checkpoints.save_best({"blueprint": blueprint, "policy": weights})

    def save(self) -> None:
        with self._timed("saving"):
            for name, parameter in self.agent.named_parameters():
                if not parameter.isfinite().all():
                    raise TrainingError(f"Training diverged: the weights {name} became non-finite.")
            if ranks.count() > 1:
                self._check_ranks_agree()
            with_buffer = self.settings.checkpoint.buffer or self.agent.needs.on_policy
            on_gpu = torch.cuda.is_initialized()
            parts = {
                "blueprint": self.blueprint | {"env_steps": self.tally.env_steps},
                "policy": self.agent.policy.state_dict(),
                "agent": self.agent.state_dict(),
                "best": self._best_weights if self._scored["best"] else None,
                "source": self.source.state_dict(),
                "buffer": self.buffer.state_dict() if with_buffer or not self.tally.env_steps else None,
                "run": {
                    "tally": self.tally.state_dict(),
                    "scored": self._scored,
                    "unscored": [tuple(score) for score in self.evaluator.waiting],
                    "random": torch.get_rng_state(),
                    "cuda_random": torch.cuda.get_rng_state() if on_gpu else None,
                    "metrics_size": self.folder.metrics_size(),
                    "exact": self._exact,
                },
            }
            self._checkpoints.save(self.tally.env_steps, parts, self.settings.checkpoint.keep)

    def _check_ranks_agree(self) -> None:
        own = weights_sha256(self.agent.policy.state_dict())
        if distributed.all_reduce_max(own != distributed.broadcast(own)):
            raise TrainingError(
                "The ranks' policies have drifted apart. An agent must take its steps with "
                "rl.accel.optimizer.Optimizer, and all ranks need the same kind of processor."
            )

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = perf_counter()
        yield
        self.tally.times[phase] += perf_counter() - began

    def write_summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        last, best = self._scored["last"], self._scored["best"]
        scored_now = last is not None and last["env_steps"] == self.tally.env_steps
        saved_now = status in ("finished", "interrupted")
        summary = {
            "status": status,
            "env_steps": self.tally.env_steps,
            "eval_return": last["eval/return"] if last and scored_now and saved_now else None,
            "best_eval_return": best and best["eval/return"],
            "train_seconds": self.tally.train_seconds,
            "weights_sha256": weights_sha256(self.agent.policy.state_dict()) if saved_now else None,
            "exact": self._exact,
            "error": error,
        }
        self.folder.write_summary(summary)
        return summary


def weights_sha256(weights: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].cpu().numpy().tobytes())
    return digest.hexdigest()
