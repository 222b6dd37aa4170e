"""The first start of a fork: the parent's checkpoint, made to suit the fork's keys."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from rl.config.key_changes import KeyChanges, UnchangeableError
from rl.config.keys import MOVABLE, essentials, is_under
from rl.core.agent import Agent, Buffer
from rl.core.errors import ConfigError
from rl.core.layout import difference
from rl.core.seeding import Role, derived_seed
from rl.core.spec import EnvSpec
from rl.runs.checkpoints import Checkpoints
from rl.runs.folder import read_rows
from rl.runs.lineage import INSTEAD, OF_AGENT, OF_ENVS, parent_of
from rl.runs.migrations import with_added_keys
from rl.runs.request import Request
from rl.state.attributes import PROBE
from rl.state.leaves import leaves
from rl.state.random_streams import is_generator, seed_generator, seed_global_streams
from rl.system import ranks

log = logging.getLogger(__name__)

_OF_SCORES = ("score", "eval")


class Fork:
    """`saved` is the checkpoint, which the run restores as a resume would. The parent is only read."""

    def __init__(self, request: Request) -> None:
        self._request, self._origin = request, request.record["forked_from"]
        self._parent = parent_of(request.record)
        self._before = before = self._parent.saved()
        self.saved = self._checkpoint()
        self._steps = steps = self.saved["blueprint"]["env_steps"]
        self.rows = [] if ranks.rank() else read_rows(self._parent.path, self.saved["run"]["metrics_size"])
        self._changed = [
            key for key in self._parent.differences(request.config) if key not in ("total_steps", *MOVABLE)
        ]
        values = with_added_keys(essentials(before))
        self._origin["changed"] = {key: values.get(key) for key in self._changed if key != "seed"}
        self._origin["env_steps"] = steps
        self._origin.setdefault("total_steps", int(before["total_steps"]))  # A resume may raise it later.
        self._refuse_idle()
        self._new_seed = derived_seed(request.settings.seed, Role.FORK, steps)
        self.changes_envs = self._changes(OF_ENVS)
        self.new_callbacks = {n for n in request.config["callbacks"] if self._changes([f"callbacks.{n}"])}
        self._drop_what_no_longer_holds()

    def _changes(self, names: Sequence[str]) -> bool:
        return any(is_under(key, names) for key in self._changed)

    def _checkpoint(self) -> dict[str, Any]:
        """The parent's newest, or for a fork that has started before the same one again."""
        path = self._parent.path
        checkpoints = Checkpoints(path / "ranks" / str(ranks.rank()) if ranks.rank() else path)
        if (steps := self._origin.get("env_steps")) is None:
            return checkpoints.load_together()
        if steps not in checkpoints.steps():
            raise ConfigError(
                f"The run is a fork of {path} at env step {steps:,}, and that checkpoint is gone. Restore "
                f"it, or go on from the newest with fork={path}."
            )
        return checkpoints.load(steps)

    def _refuse_idle(self) -> None:
        total = self._request.settings.total_steps
        if self._steps < total:
            return
        fact = f"The run in {self._parent.path} is at env step {self._steps:,}, and total_steps is {total:,}"
        if total != self._origin["total_steps"] or not all(is_under(k, _OF_SCORES) for k in self._changed):
            raise ConfigError(f"{fact}, so its fork would not train. Give a larger total_steps.")
        log.warning("%s. Give a larger total_steps to train on.", fact)

    def _drop_what_no_longer_holds(self) -> None:
        saved, run = self.saved, self.saved["run"]
        if self._changed:
            run["stopped_at"] = None
        if run["origin"]:  # Only a key that the fork does not change counts as edited.
            values, own = self._request.essentials(), {*self._changed, *self._parent.templates()}
            run["origin"]["config"] = {
                **{key: value for key, value in run["origin"]["config"].items() if key not in own},
                **{key: values[key] for key in own if key in values},
            }
        for name in self.new_callbacks:
            run["callbacks"].pop(name, None)
        if self._changes(["callbacks"]):
            run["hooks"] = None
        if self._changes(OF_AGENT):  # It may act otherwise, and compile otherwise.
            saved["policy"].pop(PROBE, None)
            run["compile"] = {}
        if self._changes([*_OF_SCORES, "env", "wrappers"]):
            saved["best"], run["scored"], run["unscored"] = None, {"last": None, "best": None}, []
        if saved["source"] and (self.changes_envs or self._changes(["seed"])):
            for collector in saved["source"].get("workers", [saved["source"]]):
                collector |= {"new_seed": self._new_seed} | ({"envs": None} if self.changes_envs else {})
            if run["tally"].get("whole") is not None:  # The first episodes are staggered again.
                run["tally"]["whole"].zero_()

    def refuse_other_spaces(self, spec: EnvSpec) -> None:
        if not self.changes_envs:
            return
        stored, now = map(EnvSpec.from_json, (self.saved["blueprint"]["spec"], spec.to_json()))
        found = {"agents": now.agents != stored.agents and f"{now.agents} against {stored.agents}"}
        for name in ("observation_space", "action_space", *["state_space"] * bool(now.team and stored.team)):
            found[name] = difference(getattr(now, name), getattr(stored, name)) or False
        for name in filter(found.get, found):
            keys = ", ".join(key for key in self._changed if is_under(key, OF_ENVS))
            raise ConfigError(
                f"A fork cannot change {keys}, since the env would differ in its {name}: {found[name]}. "
                "The checkpoint's networks and buffer need the parent's. Leave it out."
            )

    @contextlib.contextmanager
    def loading(self, agent: Agent, buffer: Buffer, spec: EnvSpec) -> Iterator[None]:
        """Wraps the learner's loading of `saved`: checks the changed keys before, and assigns them after."""
        try:
            keys = self._key_changes(spec)
            yield
            if keys:
                keys.apply(agent)
        except UnchangeableError as error:
            raise ConfigError(f"A fork cannot change {error}. {INSTEAD}") from None
        if self._changes(["seed"]):
            seed = derived_seed(self._new_seed, Role.BUFFER, ranks.rank())
            held = (leaf.value for leaf in leaves((buffer, agent)).values())
            for place, generator in enumerate(filter(is_generator, held)):
                seed_generator(generator, derived_seed(seed, Role.FORK, place))
        self._note_history(agent.needs.rollout_steps, spec.num_envs * ranks.count())

    def _key_changes(self, spec: EnvSpec) -> KeyChanges | None:
        config, settings = self._request.buildable(), self._request.settings
        typed = {key.removeprefix("agent.") for key in self._origin["keys"] if key.startswith("agent.")}
        if not typed and not self._changes(OF_AGENT):
            return None
        before = {}
        for section in ("agent", "optimizer"):
            changed = {key.split(".")[1] for key in self._changed if key.startswith(f"{section}.")}
            before[section] = {name: value for name, value in config[section].items() if name not in changed}
            before[section] |= {n: value for n, value in self._before[section].items() if n in changed}
        ended = {n: v for n, v in self._before["schedules"].items() if v and n not in settings.schedules}
        typed -= {*settings.schedules, *(f"{name}_schedule" for name in settings.schedules)}
        return KeyChanges(config, before, spec, settings.first_seed, typed, ended)

    def _note_history(self, rollout_steps: int, num_envs: int) -> None:
        """Records what a report needs of the parent, whose folder may be gone by then."""
        origin, steps = self._origin, self._steps
        every = int(self._before["checkpoint"]["every"] or 0)
        a_round = int(self._before["agent"].get("rollout_steps", rollout_steps)) * num_envs
        # Rounds differ in their real steps, so one checkpoint of two seeds has two step counts.
        due = steps - steps % every if every and steps >= every and steps % every < a_round else steps
        origin.setdefault("due_at", origin["total_steps"] if steps >= origin["total_steps"] else due)
        for kind, now in (("code", self._request.code()), ("given", self._request.objects)):
            origin[kind] = {
                name: text
                for start in self._parent.record["starts"]
                for name, text in start.get(kind, {}).items()
                if not start.get("idle") and now.get(name, text if kind == "code" else None) != text
            }

    def begin(self) -> None:
        """Call this once the global random streams are restored."""
        if self._changes(["seed"]):
            seed_global_streams(derived_seed(self._new_seed, Role.LEARNER, ranks.rank()))
        log.info("Forking %s at env step %d.", self._parent.path, self._steps)
