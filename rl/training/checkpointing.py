"""What a checkpoint holds of a run, and how a resume restores it."""

import logging
from typing import Any

from torch import nn

from rl.compile import choice
from rl.config.nodes import leaves
from rl.core.errors import ConfigError, TrainingError
from rl.runs.checkpoints import Checkpoints
from rl.runs.migrations import migrate_learner
from rl.runs.provenance import arithmetic
from rl.runs.request import Request
from rl.runs.saved_policy import weights_sha256
from rl.runs.structure import structure_of
from rl.state.attributes import Attributes
from rl.state.hooks import differing_hooks, hooks
from rl.state.random_streams import global_streams, restore_global_streams
from rl.system import distributed, ranks
from rl.system.authorship import is_shipped
from rl.training.callbacks import Callbacks
from rl.training.metrics import MetricTracker
from rl.training.parts import Parts
from rl.training.scoreboard import Scoreboard

log = logging.getLogger(__name__)


def make_blueprint(request: Request, parts: Parts) -> dict[str, Any]:
    """How to build the agent again, and the settings that decide how its arithmetic rounds."""
    numerics = {
        "device": parts.device.type,
        "threads": request.settings.threads,
        "buffer.storage": parts.buffer.device.type,
        **choice.numerics(parts.accelerator),
        **arithmetic(),
    }
    nodes = request.blueprint()
    targets = (str(name) for key, name in leaves(nodes).items() if key.endswith("._target_"))
    is_ours = all(is_shipped(name.rpartition(".")[0]) for name in targets)
    structure = None if is_ours else structure_of(parts.agent.policy)
    return nodes | {"spec": parts.source.spec.to_json(), "numerics": numerics, "structure": structure}


def non_finite_weights(agent: nn.Module) -> list[str]:
    return [name for name, parameter in agent.named_parameters() if not parameter.isfinite().all()]


class Checkpointer:
    """Build it before any callback has run: it saves the agent's attributes that change from then on."""

    def __init__(
        self,
        request: Request,
        parts: Parts,
        blueprint: dict[str, Any],
        tracker: MetricTracker,
        scoreboard: Scoreboard,
        callbacks: Callbacks,
    ) -> None:
        self._request, self._parts, self._blueprint = request, parts, blueprint
        self._tracker, self._scoreboard, self._callbacks = tracker, scoreboard, callbacks
        self._checkpoints = Checkpoints(request.files.path)
        self.attributes = Attributes(parts.agent)
        self.attributes.note_changed(parts.inherited)
        self.origin: dict[str, Any] = {}  # The request's, once the run has imported all its code.
        self.inexact: list[str] = []  # Why this run's resumes were not exact.
        self.saved_at = -1  # The env step of the newest checkpoint.

    def save(self, policy: dict[str, Any], source: dict[str, Any] | None) -> None:
        """`source` is the state of the envs and their collectors, or None if the envs are stuck."""
        parts, settings, env_steps = self._parts, self._request.settings, self._tracker.env_steps
        agent = parts.agent
        with_buffer = settings.checkpoint.buffer or agent.needs.on_policy or settings.offline or not env_steps
        content = {
            "blueprint": self._blueprint | {"env_steps": env_steps},
            "policy": policy,
            "agent": agent.state_dict(),
            "best": self._scoreboard.best_weights,
            "source": source,
            "buffer": parts.buffer.state_dict() if with_buffer else None,
            "run": {
                "tally": self._tracker.state_dict(),
                **self._scoreboard.state_dict(),
                **global_streams(),
                "attributes": self.attributes.changes(and_arrays=True),
                "unsaved": self.attributes.unsaved(),
                "frozen": [
                    name for name, parameter in agent.named_parameters() if not parameter.requires_grad
                ],
                "compile": parts.accelerator.histories,
                "callbacks": self._callbacks.state_dict(),
                "stopped_at": settings.total_steps if self._callbacks.view.stopped else None,
                "metrics_size": self._request.files.metrics_size(),
                "exact": not self.inexact,
                "inexact": self.inexact,
                "origin": self.origin,
                "hooks": hooks(agent, parts.buffer),
            },
        }
        self._checkpoints.save(env_steps, content, settings.checkpoint.keep)
        self.saved_at = env_steps

    def refuse_bad_weights(self) -> None:
        agent = self._parts.agent
        if names := non_finite_weights(agent):
            raise TrainingError(f"Training diverged: the weights {names[0]} became non-finite.")
        if ranks.count() > 1:
            digest = weights_sha256(agent.policy)
            if distributed.all_reduce_max(digest != distributed.broadcast(digest)):
                raise TrainingError(
                    "The ranks' policies have drifted apart. An agent must take its steps with "
                    "rl.accel.optimizer.Optimizer, and all ranks need the same kind of processor."
                )

    def load_learner(self, saved: dict[str, Any]) -> list[str]:
        """Restores the agent, buffer and callbacks, and changes no file. Returns why that was not exact."""
        state, parts, agent = saved["run"], self._parts, self._parts.agent
        lost = migrate_learner(saved, agent, parts.accelerator.compiles)
        try:
            agent.load_state_dict(saved["agent"])
        except (RuntimeError, KeyError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ConfigError(f"The checkpoint does not fit the agent as its code is now. {cause}") from None
        if saved["buffer"] is None:
            lost.append("the buffer was not saved and starts empty")
        else:
            parts.buffer.load_state_dict(saved["buffer"])
        if saved["source"] is None:
            lost.append("the envs were stuck when the run stopped, and start new episodes")
        for name, before in saved["blueprint"]["numerics"].items():
            if before != (now := self._blueprint["numerics"].get(name, before)):
                lost.append(f"{name} was {before} and is now {now}")
        lost += self._request.changes_since(state["origin"])

        missing = self.attributes.load(state["attributes"]) + state["unsaved"]
        lost += [f"the agent's {path} was not restored; keep that in get_extra_state" for path in missing]
        for name, parameter in agent.named_parameters():
            parameter.requires_grad_(name not in state["frozen"])
        parts.accelerator.histories = state["compile"]
        self._callbacks.view.stopped = state["stopped_at"] == self._request.settings.total_steps
        return lost + self._callbacks.load_state_dict(state["callbacks"])

    def lost_hooks(self, saved: dict[str, Any]) -> list[str]:
        """Call it after `accelerate`, whose wrappers were in place when the checkpoint was saved."""
        before = saved["run"]["hooks"]
        return [] if before is None else differing_hooks(before, hooks(self._parts.agent, self._parts.buffer))

    def load_progress(self, saved: dict[str, Any]) -> list[str]:
        """Restores counts, scores and random streams, and rolls the run's files back to the checkpoint.

        Returns why that was not exact.
        """
        state = saved["run"]
        self._tracker.load_state_dict(
            state["tally"] | ({} if saved["source"] else {"running": None, "highest": None})
        )
        self.inexact, self.saved_at = state["inexact"], self._tracker.env_steps
        restore_global_streams(state)
        self._checkpoints.roll_back(self.saved_at)
        is_whole = self._request.files.cut_metrics(state["metrics_size"], self.saved_at)
        self._scoreboard.load_state_dict(state, saved["best"])
        return [] if is_whole else ["metrics.jsonl has been damaged or edited"]

    def note_inexact(self, reasons: list[str]) -> None:
        """Warns of the reasons, and moves them to `inexact`."""
        if reasons:
            self.inexact = list(dict.fromkeys([*self.inexact, *reasons]))
            log.warning("The resume is not exact: %s.", "; ".join(reasons))
            reasons.clear()
