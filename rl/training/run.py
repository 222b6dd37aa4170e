"""One start of a run, from its checked config to its summary: what the loop calls between its steps."""

import contextlib
import logging
import shlex
import signal
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch

from rl.accel import precision
from rl.accel.optimizer import Optimizer
from rl.compile import choice
from rl.compile.accelerator import Accelerator
from rl.config.agents import AgentCheck
from rl.config.limits import refuse_large_round
from rl.config.secrets import scrubbed_config, scrubbed_text
from rl.config.vector_envs import is_shaped
from rl.core.agent import Agent, Buffer
from rl.core.envs import info_shapes
from rl.core.errors import ConfigError, ManyfoldError, TrainingError
from rl.core.numbers import shown
from rl.core.outcomes import absent_keys
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seed
from rl.loggers import Logger
from rl.loggers.terminal import Terminal
from rl.nets.modes import TrainingMode, batch_norms
from rl.runs.checkpoints import Checkpoints
from rl.runs.folder import read_rows, read_summary
from rl.runs.provenance import arithmetic
from rl.runs.request import Request
from rl.state.attributes import Attributes
from rl.state.hooks import differing_hooks, hooks
from rl.state.random_streams import seed_global_streams
from rl.state.replicas import CopyError
from rl.system import distributed, ranks
from rl.system.resources import parallel_jobs
from rl.system.signals import Interrupted, Stalled, StopRequest
from rl.training import state
from rl.training.callbacks import Callbacks
from rl.training.collector import Round, Source
from rl.training.evaluator import Evaluator
from rl.training.metrics import MetricTracker
from rl.training.saved_copy import SavedCopy

log = logging.getLogger(__name__)


class Run:
    def __init__(self, request: Request, stop: StopRequest, cleanup: contextlib.ExitStack) -> None:
        self.request, self.settings, self.files, self.stop = request, request.settings, request.files, stop
        self._cleanup, self._checkpoints = cleanup, Checkpoints(self.files.path)
        self.summary = read_summary(self.files.path)
        cleanup.callback(self._let_go)
        torch.set_num_threads(self.settings.threads)
        self.scored: dict[str, dict[str, float] | None] = {"last": None, "best": None}
        self.best_weights: Tensors | None = None
        self.inexact: list[str] = []  # Why its resumes were not exact.
        self._envs_lost, self._saved_at = False, -1
        began = distributed.all_reduce_max(self.files.has_rows())
        began = began or distributed.all_reduce_min(len(self._checkpoints.steps()))
        # None for a new run, and for one that died before its first checkpoint.
        self.saved = self._checkpoints.load_together() if request.resuming and began else None

    def _let_go(self) -> None:
        """Of every part, once all are closed. A caller or a traceback may hold on to this object."""
        if hasattr(self, "callbacks"):
            self.callbacks.last_step = self.tracker.env_steps
        self.__dict__ = {"files": self.files, "summary": self.summary}

    def closing(self, part: Any) -> Any:
        self._cleanup.callback(part.close)
        return part

    def is_over(self) -> bool:
        """Whether it has finished already. Nothing is then built, and nothing changes."""
        steps, total = self.saved["blueprint"]["env_steps"] if self.saved else -1, self.settings.total_steps
        over = self.summary.get("status") == "finished" and self.summary["env_steps"] == steps
        over = over and (steps >= total or (self.saved or {})["run"].get("stopped_at") == total)
        if over := bool(distributed.all_reduce_min(over)):
            log.info("This run has finished. Give a larger total_steps to train on.")
            self.request.note_idle_start()
        return over

    @contextlib.contextmanager
    def started(
        self,
        *,
        device: torch.device,
        source: Source,
        agent: Agent,
        buffer: Buffer,
        evaluator: Evaluator,
        accelerator: Accelerator,
        logger: Logger,
        callbacks: dict[str, Any],
    ) -> Iterator[None]:
        """Around the loop. It leaves a summary whatever happens, and raises unless the run has finished."""
        self.source, self.agent, self.buffer, self.evaluator = source, agent, buffer, evaluator
        self.accelerator, self._logger = self.closing(accelerator), logger
        self._cleanup.enter_context(precision.for_the_run(self.settings.precision, device))
        self._precision = precision.while_learning(self.settings.precision)
        shaped = is_shaped(self.request.config)
        self.tracker = MetricTracker(
            source.spec.agents, self.settings.log_info, source.spec.staggered, shaped
        )
        self.attributes = Attributes(agent)
        self._refusals: list[Exception] = []  # They end the run, after a checkpoint.
        self._copy = SavedCopy(
            agent, self.request.buildable(), self.settings, source.spec, self._refusals.append
        )
        self._device, self.callbacks = device, Callbacks(self, callbacks)
        lost = self._prepare()
        try:
            with contextlib.closing(self._terminal):
                self._begin(lost)
                yield
                status = self._end()
        except Exception as error:
            with contextlib.suppress(ManyfoldError):  # The disk may be full.
                logger.finish(self._write_summary("failed", scrubbed_config(str(error))))
            raise
        logger.finish(self._write_summary(status))
        if status == "interrupted":
            folder = shlex.quote(str(self.files.path))
            log.info("Interrupted at env step %d. To go on: resume=%s", self.tracker.env_steps, folder)
            raise Interrupted(128 + (self.stop.signal or 0))
        if not ranks.rank():
            steps, seconds, score = (
                self.summary[key] for key in ("env_steps", "train_seconds", "eval_return")
            )
            log.info(
                "Finished %s env steps in %.1f s of training. Evaluation return: %s",
                f"{steps:,}",
                seconds,
                shown(score),
            )

    def _prepare(self) -> list[str]:
        """All that may refuse the run, and no change to a file. Returns why a resume is not exact."""
        agent, saved, settings = self.agent, self.saved, self.settings
        if settings.team_reward and self.source.spec.team is None:
            raise ConfigError("team_reward shares a team's rewards, and the env has one agent. Leave it out.")
        refuse_large_round(
            settings,
            self.source.spec,
            agent.needs.rollout_steps,
            self._device.type == "cpu",
            resuming=saved is not None,
        )
        numerics: dict[str, Any] = {"device": self._device.type, "threads": settings.threads}
        numerics |= {"buffer.storage": self.buffer.device.type}
        numerics |= choice.numerics(self.accelerator) | arithmetic()
        self.blueprint = self.request.blueprint() | {"spec": self.source.spec.to_json(), "numerics": numerics}
        if ranks.count() > 1:  # The same first weights, and from then on draws of its own.
            for parameter in agent.parameters():
                parameter.data.copy_(distributed.broadcast(parameter.data))
            if ranks.rank():
                seed_global_streams(derived_seed(settings.seed, Role.LEARNER, ranks.rank()))
        self._check_agent = AgentCheck(agent)
        self.callbacks.call("on_start")
        self.attributes.changes()  # What that has set is saved from now on, even once it is set back.
        self.training_mode = TrainingMode(agent)
        self._shared_statistics = batch_norms(agent) if ranks.count() > 1 else []
        self._loss_totals = [module.loss_total for module in agent.modules() if isinstance(module, Optimizer)]
        lost = state.load_learner(self, saved) if saved else []
        self._check_agent()
        agent.accelerate(self.accelerator)
        self.buffer.accelerate(self.accelerator)
        self.tracker.accelerate(self.accelerator)
        self.tracker.on_non_finite = self._refuse_divergence
        self.source.policy_changes = self._copy.attributes.changes
        steps, envs = agent.needs.rollout_steps, saved and saved["source"]
        keys = [*info_shapes(agent.info_keys).items(), *getattr(self.buffer, "info_keys", ())]
        lost += self.source.start(agent.policy, steps, self.accelerator, envs, keys, settings.log_info)
        if saved and saved["run"]["hooks"] is not None:
            lost += differing_hooks(saved["run"]["hooks"], hooks(agent, self.buffer))
        name = self.files.path.name if parallel_jobs() > 1 else None
        self._terminal = Terminal(settings.total_steps, name, settings.outcomes)
        self.stop.unwatch()
        self.origin = self.request.origin()
        if not ranks.rank():
            self.request.introduce(self._logger)
        return lost

    def _begin(self, lost: list[str]) -> None:
        self.tracker.restart_clock()
        resuming = self.saved is not None
        if self.saved is not None:
            state.load_progress(self, self.saved)
            self._copy.resume(self.saved["policy"])
            self._checkpoints.roll_back(self.tracker.env_steps)
            if not self.files.cut_metrics(self.saved["run"]["metrics_size"], self.tracker.env_steps):
                lost.append("metrics.jsonl has been damaged or edited")
            self._saved_at = self.tracker.env_steps
            self.saved.clear()  # It maps the checkpoint's file, which would stay in memory and on disk.
            self._save_best()
            log.info("Resuming at env step %d.", self.tracker.env_steps)
            self._note_inexact(lost)
        self._compiled_before = self.tracker.times["compiling"]
        self._write_summary("running")
        if not ranks.rank():
            self._terminal.begin(self.tracker.env_steps)
        if not resuming:
            self.callbacks.write_rows()
            self.save()  # So that even a run which fails at once can be opened and resumed.

    def _note_inexact(self, reasons: list[str]) -> None:
        if reasons:
            self.inexact = list(dict.fromkeys([*self.inexact, *reasons]))
            log.warning("The resume is not exact: %s.", "; ".join(reasons))
            reasons.clear()

    def goes_on(self) -> bool:
        """Between two rounds. Every rank gives the same answer."""
        self._terminal.advance(self.tracker.env_steps)
        if self._is_cut_short() or self._is_done():
            return False
        self._take_scores(wait=self.callbacks.listen)
        heard = self.callbacks.listen or (self.stop.requested() and ranks.count() == 1)
        return not heard or not (self._is_cut_short() or self._is_done())

    def _is_cut_short(self) -> bool:
        if getattr(self._logger, "asks_to_stop", False):  # As by W&B's Stop button.
            self.stop.signal = self.stop.signal or signal.SIGINT
        if number := distributed.all_reduce_max(self.stop.signal or 0):
            self.stop.signal = self.stop.signal or number  # So that all ranks exit alike.
        return self.callbacks.have_failed() or bool(number or self._refusals)

    def _is_done(self) -> bool:
        return self.tracker.env_steps >= self.settings.total_steps or self.callbacks.stopped

    def collect(self) -> Round | None:
        """None if the envs are stuck after a stop signal, or the workers have another policy."""
        try:
            collected: Round | None = self._unless_stuck(self.source.collect)
        except CopyError as error:
            if ranks.count() > 1:  # The others cannot save with this one.
                raise
            self._refusals.append(error)
            return None
        if collected is not None:
            self._copy.see(collected.rows)
        return collected

    def _unless_stuck(self, ask: Callable[[], Any]) -> Any:
        try:
            with self.stop.watching(self.source.heartbeat):
                return ask()
        except Stalled:
            if ranks.count() > 1:  # The others are waiting for a sum, and cannot save with this one.
                raise
            self._envs_lost = True
            return None

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        began = perf_counter() - self.accelerator.seconds
        with self.training_mode, self._precision:
            yield
        for layer in self._shared_statistics:
            for statistic in (layer.get_buffer("running_mean"), layer.get_buffer("running_var")):
                statistic.copy_(distributed.all_reduce_mean(statistic))
        self.tracker.times["learning"] += perf_counter() - self.accelerator.seconds - began

    def add_metrics(self, metrics: Tensors) -> None:
        self.tracker.add_metrics(metrics, self._loss_totals)

    def _refuse_divergence(self, missing: list[str], losses_are_finite: bool) -> None:
        """A non-finite loss or weight stops the run, before a checkpoint could save its cause."""
        if not losses_are_finite or (missing and state.non_finite_weights(self.agent)):
            raise TrainingError(
                f"Training diverged at env step {self.tracker.env_steps}: {', '.join(missing) or 'a loss'} "
                "became non-finite. Try a lower agent.learning_rate, or smaller rewards."
            )

    def log(self, row: dict[str, float] | None = None) -> None:
        if row is None:
            self.tracker.times["compiling"] = self._compiled_before + self.accelerator.seconds
            row = self.tracker.row()
            self._check_agent()
        if not ranks.rank():
            self.files.log(row)
            self._terminal.log(row)
            self._logger.log(row)

    def weights(self) -> dict[str, Any]:
        return self._copy.weights()

    def evaluate(self) -> None:
        """Once for each env step."""
        self.tracker.settle()
        newest = self.evaluator.waiting[-1].row if self.evaluator.waiting else self.scored["last"]
        weights, is_new = self.weights(), newest is None or newest["env_steps"] != self.tracker.env_steps
        if is_new and not ranks.rank() and not self._refusals:
            self.evaluator.submit(weights, self.tracker.stamp(), self.tracker.flags_success)

    def _take_scores(self, wait: bool) -> None:
        """A stop signal ends the wait; the weights that are not scored yet go into the checkpoint."""
        rows = []
        try:
            if self.evaluator.waiting:
                with self.tracker.timing("evaluating"):
                    for row, weights in self.evaluator.scores(wait, self.stop, self.scored["last"] or ()):
                        self.log(row)
                        rows.append(row)
                        best, self.scored["last"] = self.scored["best"], row
                        if best is None or row["eval/return"] > best["eval/return"]:
                            self.scored["best"], self.best_weights = row, weights
                            self._save_best()
        except ManyfoldError:
            with contextlib.suppress(ManyfoldError):  # A failed evaluation must not cost the training.
                if ranks.count() == 1:  # The other ranks are not saving now.
                    self.callbacks.on_scores(rows)
                    self.save()
            raise
        if self.callbacks.listen:
            self.callbacks.on_scores(rows)

    def _refuse_absent_infos(self) -> None:
        """Only at the end, since a key may come with rare episodes alone."""
        keys = self.settings.log_info
        absent = absent_keys(keys, read_rows(self.files.path)) if keys and not ranks.rank() else []
        if keys and (names := distributed.broadcast(", ".join(absent))):
            raise ConfigError(
                f"log.info has {names}, which no episode's last info had. The training is saved: finish the "
                f"run with resume={shlex.quote(str(self.files.path))} and a log.info without that."
            )

    def _save_best(self) -> None:
        if best := self.scored["best"]:
            blueprint = self.blueprint | {"env_steps": best["env_steps"]}
            self._checkpoints.save_best({"blueprint": blueprint, "policy": self.best_weights})

    def save(self) -> None:
        self.accelerator.check()  # No checkpoint holds what a stale trace has computed.
        with self.tracker.timing("saving"):
            self._note_inexact(self.accelerator.inexact)
            envs = None if self._envs_lost else self._unless_stuck(self.source.state_dict)
            would_replace_a_better_one = envs is None and self._saved_at == self.tracker.env_steps
            if not would_replace_a_better_one:
                self._check_agent()
                self._checkpoints.save(
                    self.tracker.env_steps, state.parts(self, envs), self.settings.checkpoint.keep
                )
                self._saved_at = self.tracker.env_steps

    def _end(self) -> str:
        """Returns the status. The final weights are on disk before they are evaluated."""
        if done := self._is_done():
            if self.tracker.logged_steps != self.tracker.env_steps:
                self.log()
            self.evaluate()
        self.save()
        if done and not self._is_cut_short():
            self._take_scores(wait=True)
            self.save()
            self._is_cut_short()
        done = done and not distributed.all_reduce_max(len(self.evaluator.waiting))
        if self._refusals:
            raise self.callbacks.failure or self._refusals[0]
        if done and not self.callbacks.have_failed():
            self._refuse_absent_infos()
            self.callbacks.call("on_end")
        if self.callbacks.have_failed():
            raise self.callbacks.failure or TrainingError(
                "A callback raised on another rank; see its output."
            )
        return "finished" if done else "interrupted"

    def _write_summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        last, best = self.scored["last"], self.scored["best"]
        scored_now = last is not None and last["env_steps"] == self.tracker.env_steps
        saved_now = status in ("finished", "interrupted")
        self.summary = {
            "status": status,
            "env_steps": self.tracker.env_steps,
            "eval_return": last["eval/return"] if last and scored_now and saved_now else None,
            "best_eval_return": best and best["eval/return"],
            "train_seconds": self.tracker.train_seconds,
            "weights_sha256": state.weights_sha256(self.agent.policy.state_dict()) if saved_now else None,
            "exact": not self.inexact,
            "inexact": scrubbed_text("; ".join(self.inexact)) or None,
            "error": error,
        }
        if last and scored_now and saved_now:
            keys = (f"eval/{name}" for name in self.settings.outcomes)
            self.summary |= self.tracker.outcomes | {key: last[key] for key in keys if key in last}
        self.files.write_summary(self.summary)
        return self.summary
