"""A run's life cycle: starting or resuming, the steps that the loop calls, and ending."""

import contextlib
import logging
import shlex
import signal
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rl.accel import precision
from rl.accel.optimizer import Optimizer
from rl.accel.ownership import list_adopted
from rl.config.agents import AgentCheck
from rl.config.allocations import training_bytes
from rl.config.limits import refuse_large_round
from rl.config.secrets import scrubbed_config
from rl.config.vector_envs import is_shaped
from rl.core.envs import info_shapes
from rl.core.errors import ConfigError, ManyfoldError, TrainingError
from rl.core.outcomes import absent_keys, absent_sums, sum_names
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seed
from rl.loggers.batch_terminal import BatchTerminal, MemberTerminal
from rl.loggers.terminal import Terminal
from rl.nets.modes import TrainingMode
from rl.runs.checkpoints import Checkpoints
from rl.runs.folder import read_rows, read_summary
from rl.runs.request import Request
from rl.state.random_streams import seed_global_streams
from rl.state.replicas import CopyError
from rl.system import distributed, ranks
from rl.system.batch import claim, current_member
from rl.system.resources import parallel_jobs
from rl.system.signals import Interrupted, Stalled, StopRequest
from rl.training.callbacks import Callbacks, LiveRun
from rl.training.checkpointing import Checkpointer, make_blueprint, non_finite_weights
from rl.training.collector import Round
from rl.training.learning_phase import LearningPhase
from rl.training.metrics import MetricTracker
from rl.training.parts import Parts
from rl.training.saved_policy_check import SavedPolicyCheck
from rl.training.scoreboard import Scoreboard, refuse_unknown_score
from rl.training.starting_point import starting_point
from rl.training.summary import announce, summarize

log = logging.getLogger(__name__)


class Run:
    def __init__(self, request: Request, stop: StopRequest, cleanup: contextlib.ExitStack) -> None:
        self.request, self.settings, self.files = request, request.settings, request.files
        self._stop, self._cleanup, self._member = stop, cleanup, current_member.get()
        self.summary = read_summary(self.files.path)
        cleanup.callback(self._drop_parts)
        torch.set_num_threads(self.settings.threads)
        self._envs_are_stuck = False
        self._deferred_errors: list[Exception] = []  # They end the run, but only after a checkpoint.
        self._checkpoints = Checkpoints(self.files.path)
        self.saved, self.fork = starting_point(request, self._checkpoints)

    def _drop_parts(self) -> None:
        """Frees the run's memory, although a caller or a traceback may still hold this object."""
        self.__dict__ = {"files": self.files, "summary": self.summary}

    def closing(self, part: Any) -> Any:
        """Returns `part`, which is closed when the run ends."""
        self._cleanup.callback(part.close)
        return part

    def is_over(self) -> bool:
        """Whether the run had finished before this start, so that there is nothing to build or train."""
        steps, total = self.saved["blueprint"]["env_steps"] if self.saved else -1, self.settings.total_steps
        over = self.summary.get("status") == "finished" and self.summary["env_steps"] == steps
        over = over and (steps >= total or (self.saved or {})["run"]["stopped_at"] == total)
        if over := bool(distributed.all_reduce_min(over)):
            log.info("This run has finished. Give a larger total_steps to train on.")
            self.request.note_idle_start()
        return over

    # Before and after the loop.

    @contextlib.contextmanager
    def started(self, parts: Parts) -> Iterator[None]:
        """Wraps the loop. Leaves a summary whatever happens, and raises unless the run has finished."""
        self._assemble(parts)
        lost = self._prepare()
        try:
            with contextlib.closing(self._terminal):
                self._begin(lost)
                if self._member:
                    self._member.end_turn()  # The batch starts once all its members are built.
                yield
                status = self._end()
        except Exception as error:
            with contextlib.suppress(ManyfoldError):  # The disk may be full.
                parts.logger.finish(self._write_summary("failed", scrubbed_config(str(error))))
            raise
        parts.logger.finish(self._write_summary(status))
        if status == "interrupted":
            folder = shlex.quote(str(self.files.path))
            if not self._member:  # A batch goes on as a whole, and its sweep says how.
                log.info("Interrupted at env step %d. To go on: resume=%s", self.tracker.env_steps, folder)
            raise Interrupted(128 + (self._stop.signal or 0))
        if not ranks.rank() and not self._member:  # A sweep lists its jobs' scores at its end.
            announce(self.summary, self.settings)

    def _assemble(self, parts: Parts) -> None:
        """Builds the objects that do the run's bookkeeping."""
        request, settings, spec = self.request, self.settings, parts.source.spec
        self.source, self.agent, self.buffer = parts.source, parts.agent, parts.buffer
        self.accelerator, self.schedules = self.closing(parts.accelerator), parts.schedules
        self._evaluator, self._logger, self._device = parts.evaluator, parts.logger, parts.device
        lasting = self._member.batch.cleanup if self._member else self._cleanup
        lasting.enter_context(precision.for_the_run(settings.precision, parts.device))
        sums = (name for key in settings.log_info_sum for name in sum_names(key))
        outcome_keys = tuple(dict.fromkeys((*settings.log_info, *sums, *spec.log_info)))
        refuse_unknown_score(settings, spec, outcome_keys)
        self.tracker = MetricTracker(spec.agents, outcome_keys, spec.staggered, is_shaped(request.config))
        self._view = self.closing(LiveRun(parts, self.tracker, self.files.path))
        self.callbacks = Callbacks(parts.callbacks, self._view, self._write_row)
        blueprint = make_blueprint(request, parts)
        self._scoreboard = Scoreboard(parts.evaluator, self._checkpoints, blueprint, settings.score)
        self._checkpointer = Checkpointer(
            request, parts, blueprint, self.tracker, self._scoreboard, self.callbacks
        )
        self._policy_check = SavedPolicyCheck(
            parts.agent, request.buildable(), settings, spec, self._deferred_errors.append
        )

    def _prepare(self) -> list[str]:
        """Does all that may refuse the run before any file changes. Returns why a resume is not exact."""
        agent, saved, settings, spec = self.agent, self.saved, self.settings, self.source.spec
        steps = agent.needs.rollout_steps
        if settings.team_reward and spec.team is None:
            raise ConfigError("team_reward shares a team's rewards, and the env has one agent. Leave it out.")
        carry = sum(field.nbytes for field in agent.policy.initial_carry((1, spec.num_agents)).values())
        refuse_large_round(
            settings, spec, steps, carry, self._device.type == "cpu", resuming=saved is not None
        )
        if ranks.count() > 1:  # All ranks start from the same weights, and then draw different numbers.
            for parameter in agent.parameters():
                parameter.data.copy_(distributed.broadcast(parameter.data))
            if ranks.rank():
                seed_global_streams(derived_seed(settings.seed, Role.LEARNER, ranks.rank()))
        self._check_agent = AgentCheck(agent)
        self.callbacks.start(lambda name: not self.fork or name not in self.fork.new_callbacks)
        # An attribute that `on_start` has set is saved from now on, even if it gets its first value back.
        self._checkpointer.attributes.changes()
        self.callbacks.training_mode = mode = TrainingMode(agent)
        self.learning = LearningPhase(agent, mode, settings.precision, self.tracker, self.accelerator)
        self.loss_totals = [module.loss_total for module in agent.modules() if isinstance(module, Optimizer)]
        with self.fork.loading(agent, self.buffer, spec) if self.fork else contextlib.nullcontext():
            lost = self._checkpointer.load_learner(saved) if saved else []
        self._check_agent()

        for part in (agent, self.buffer, self.tracker):
            part.accelerate(self.accelerator)
        self.tracker.on_non_finite = self._refuse_divergence
        self.source.policy_changes = self._policy_check.attributes.changes
        keys = [*info_shapes(agent.info_keys).items(), *getattr(self.buffer, "info_keys", ())]
        envs = saved and saved["source"]
        lost += self.source.start(agent.policy, steps, self.accelerator, envs, keys, settings.outcome_keys)
        lost += self._checkpointer.lost_hooks(saved) if saved else []

        name = self.files.path.name if parallel_jobs() > 1 else None
        self._terminal: Terminal | MemberTerminal = Terminal(
            settings.total_steps, name, settings.outcomes, settings.offline
        )
        if self._member:
            batch = self._member.batch
            self._terminal = MemberTerminal(batch.shared(BatchTerminal, batch), settings.total_steps)
            copies = 4 if self.accelerator.capture else 1  # A batched step stacks copies of its state.
            claim(copies * training_bytes(agent, spec), self._device.type)
        self._stop.unwatch()
        self._checkpointer.origin = self.request.origin()
        if not ranks.rank():
            self.request.introduce(self._logger)
            list_adopted(agent)
        return lost

    def _begin(self, lost: list[str]) -> None:
        if (fork := self.fork) and not ranks.rank():
            self.files.cut_metrics(0, 0)  # An earlier start may have died while it copied these rows.
            for row in fork.rows:
                self.files.log(row)
                self._logger.log(row)
        self.tracker.restart_clock()
        if self.saved is not None:
            self._policy_check.resume(self.saved["policy"])
            lost += self._checkpointer.load_progress(self.saved)
            self.saved.clear()  # Its mapped arrays would keep the checkpoint's file in memory and on disk.
            if fork:
                fork.begin()
                self.callbacks.start(fork.new_callbacks.__contains__)
            else:
                log.info("Resuming at env step %d.", self.tracker.env_steps)
            self._checkpointer.note_inexact(lost)
        self._compiled_before = self.tracker.times["compiling"]
        self._write_summary("running")
        if not ranks.rank():
            self._terminal.begin(self.tracker.env_steps)
        if self.saved is None or fork:
            self.callbacks.write_rows()
            self.save()  # Even a run that fails at once can then be opened and resumed.

    def _end(self) -> str:
        """Returns the run's status. The final weights are on disk before they are evaluated."""
        if done := self._is_done():
            if self.tracker.logged_steps != self.tracker.env_steps:
                self.log()
            self.evaluate()
        self.save()
        if done and not self._is_cut_short():
            self._log_scores(wait=True)
            self.save()
            self._is_cut_short()  # A signal may have come meanwhile, and all ranks must know of it.
        done = done and not distributed.all_reduce_max(len(self._evaluator.waiting))
        if self._deferred_errors:
            raise self.callbacks.failure or self._deferred_errors[0]
        if done and not self.callbacks.have_failed():
            self._refuse_absent_infos()
            self.callbacks.call("on_end")
        if self.callbacks.have_failed():
            raise self.callbacks.failure or TrainingError(
                "A callback raised on another rank; see its output."
            )
        return "finished" if done else "interrupted"

    def _refuse_absent_infos(self) -> None:
        """Waits until the run's end, because only rare episodes may report a key of `log.info`."""
        for setting, keys, find, where in (
            ("log.info", self.settings.log_info, absent_keys, "last info"),
            ("log.info_sum", self.settings.log_info_sum, absent_sums, "infos"),
        ):
            absent = find(keys, read_rows(self.files.path)) if keys and not ranks.rank() else []
            if keys and (names := distributed.broadcast(", ".join(absent))):
                raise ConfigError(
                    f"{setting} has {names}, which no episode's {where} had. The training is saved: finish "
                    f"the run with resume={shlex.quote(str(self.files.path))} and a {setting} without that."
                )

    def _write_summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        policy, inexact = self.agent.policy, self._checkpointer.inexact
        self.summary = summarize(
            status, error, self.settings, policy, self.tracker, self._scoreboard, inexact
        )
        self.files.write_summary(self.summary)
        return self.summary

    # The loop's steps, in the order in which it takes them.

    def goes_on(self) -> bool:
        """Whether to collect another round. Every rank gives the same answer."""
        self._terminal.advance(self.tracker.env_steps)
        if self._member:
            self._member.end_round(in_step=self.accelerator.capture)
        if self._is_cut_short() or self._is_done():
            return False
        wait = self.callbacks.want_scores
        if wait or self._evaluator.waiting:
            self._log_scores(wait)
        # A callback that got the scores, or a signal during the evaluation, may have stopped the run.
        ask_again = wait or (self._stop.requested() and ranks.count() == 1)
        return not ask_again or not (self._is_cut_short() or self._is_done())

    def is_signalled(self) -> bool:
        return self._stop.signal is not None

    def _is_cut_short(self) -> bool:
        """Whether a stop signal or an error, on any rank, ends the run early."""
        if getattr(self._logger, "asks_to_stop", False):  # W&B's Stop button does.
            self._stop.signal = self._stop.signal or signal.SIGINT
        if number := distributed.all_reduce_max(self._stop.signal or 0):
            self._stop.signal = self._stop.signal or number  # Every rank then exits as interrupted.
        return self.callbacks.have_failed() or bool(number or self._deferred_errors)

    def _is_done(self) -> bool:
        return self.tracker.env_steps >= self.settings.total_steps or self._view.stopped

    def collect(self) -> Round | None:
        """None if the envs are stuck after a stop signal, or the workers' policy is not the learner's."""
        try:
            collected: Round | None = self.unless_stuck(self.source.collect)
        except CopyError as error:
            if ranks.count() > 1:  # A checkpoint needs all ranks, and the others are not saving.
                raise
            self._deferred_errors.append(error)
            return None
        if collected is not None:
            self._policy_check.observe(collected.rows)
        return collected

    def unless_stuck(self, ask_source: Callable[[], Any]) -> Any:
        try:
            with self._stop.watching(self.source.heartbeat):
                return ask_source()
        except Stalled:
            if ranks.count() > 1:  # A checkpoint needs all ranks, and the others are waiting for a sum.
                raise
            self._envs_are_stuck = True
            return None

    def add_metrics(self, metrics: Tensors) -> None:
        self.tracker.add_metrics(metrics, self.loss_totals)

    def _refuse_divergence(self, bad_metrics: list[str], losses_are_finite: bool) -> None:
        """A non-finite loss or weight stops the run, before a checkpoint could save its cause."""
        if not losses_are_finite or (bad_metrics and non_finite_weights(self.agent)):
            cause = ", ".join(bad_metrics) or "a loss"
            infos = " An info field is NaN where the env gave none." if self.agent.info_keys else ""
            raise TrainingError(
                f"Training diverged at env step {self.tracker.env_steps}: {cause} became non-finite. "
                f"Try a lower agent.learning_rate, or smaller rewards.{infos}"
            )

    def log(self) -> None:
        """Logs the means of the training metrics since the last row."""
        self.tracker.times["compiling"] = self._compiled_before + self.accelerator.seconds
        row = self.tracker.row() | (self.schedules.row() if self.schedules else {})
        self._check_agent()
        self._write_row(row)

    def _write_row(self, row: dict[str, float]) -> None:
        if not ranks.rank():
            self.files.log(row)
            self._terminal.log(row)
            self._logger.log(row)

    def evaluate(self) -> None:
        """Hands the present weights to the evaluator, unless it has had them."""
        self.tracker.settle()
        weights = self._policy_check.weights()  # Every rank takes part in this check.
        if not (
            ranks.rank() or self._deferred_errors or self._scoreboard.has_submitted(self.tracker.env_steps)
        ):
            self._evaluator.submit(weights, self.tracker.stamp(), self.tracker.flags_success)

    def _log_scores(self, wait: bool) -> None:
        """A stop signal ends the wait. The weights that are not yet scored then go into the checkpoint."""
        rows = []
        try:
            with self.tracker.timing("evaluating") if self._evaluator.waiting else contextlib.nullcontext():
                for row in self._scoreboard.new_rows(wait, self._stop):
                    self._write_row(row)
                    rows.append(row)
        except ManyfoldError:
            with contextlib.suppress(ManyfoldError):  # A failed evaluation must not cost the training.
                if ranks.count() == 1:  # A checkpoint needs all ranks, and the others are not saving.
                    self.callbacks.on_scores(rows)
                    self.save()
            raise
        if self.callbacks.want_scores:
            self.callbacks.on_scores(rows)

    def save(self) -> None:
        self.accelerator.check()  # No checkpoint may hold what a stale trace has computed.
        with self.tracker.timing("saving"):
            self._checkpointer.note_inexact(self.accelerator.inexact)
            envs = None if self._envs_are_stuck else self.unless_stuck(self.source.state_dict)
            # A checkpoint without the envs must not replace one of the same step that has them.
            if envs is not None or self._checkpointer.saved_at != self.tracker.env_steps:
                self._check_agent()
                self._checkpointer.refuse_bad_weights()
                self._checkpointer.save(self._policy_check.weights(), envs)
