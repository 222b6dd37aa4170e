"""`schedules.KEY`: assigning the agent's keys before each round, as a callback would."""

import inspect
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from rl.compile.tracing import SCHEDULED
from rl.config.agents import constructor_keys
from rl.config.key_trials import copies_of_key
from rl.config.keys import key_of
from rl.config.nodes import Config, located, unwrapped
from rl.core.agent import Agent, Buffer
from rl.core.errors import ConfigError, suggestion
from rl.core.spec import EnvSpec
from rl.ops.schedules import ADAPTIVE, through
from rl.state.leaves import Leaf, leaves
from rl.system.authorship import is_shipped

log = logging.getLogger(__name__)


class Schedules:
    """Building this refuses each key that cannot follow its values, and gives the others their first ones.

    `config` has `rl.fit`'s objects in it. `overrides` are those of a new run.
    """

    def __init__(
        self,
        values: Mapping[str, Sequence[float]],
        config: Config,
        spec: EnvSpec,
        agent: Agent,
        buffer: Buffer,
        overrides: Sequence[str],
    ) -> None:
        self._values, self._agent = values, agent
        self._present: dict[str, float] = {}
        self._paths: dict[str, list[str]] = {}  # Where a subclass keeps a key without declaring it.
        self._copies: dict[str, list[Leaf]] = {}
        self._watched: list[tuple[str, str, Leaf]] = []  # The copies in the user's modules, by key and path.
        target = located(config["agent"]["_target_"], "agent")
        kind = unwrapped(target)
        usual, own = constructor_keys(kind)
        keys = usual | getattr(target, "keywords", {}) | config["agent"]
        own |= keys.keys() - usual.keys() - {"_target_", "share_parameters"}  # Those that end in **kwargs.
        self._declared = {name for name in values if agent.can_change(name)}
        self._whole = {name for name in values if _is_whole(kind, name, usual, keys, values[name])}
        for name in values:
            _refuse_fixed(name, keys, name in self._declared or name in own)
            _check_replaced(name, values[name][0], keys, {*map(key_of, overrides)})
        try:
            for name in values if not is_shipped(kind.__module__) else ():
                others = [value for value in self._samples(name) if value != keys.get(name)]
                self._paths[name] = copies_of_key(config, spec, name, others)
            self._rehearse(buffer)
            for name in values:
                agent.leave_to_schedule(name)
        except ConfigError as error:
            raise ConfigError(f"In schedules, {error}") from None
        self._present = {}  # A checkpoint may yet bring other values.

    def _samples(self, name: str) -> list[float]:
        """The key's given values, and one between each two."""
        given = self._values[name]
        between = (through(pair, 0.5) for pair in itertools.pairwise(given))
        return list(dict.fromkeys(self._typed(name, value) for value in (*given, *between)))

    def _typed(self, name: str, value: float) -> float:
        return int(value + 0.5 if value >= 0 else value - 0.5) if name in self._whole else float(value)

    def _rehearse(self, buffer: Buffer) -> None:
        """Goes through all given values, which checks them, and shows `compile` which numbers will change."""
        for name in self._whole:
            for value in (value for value in self._values[name] if value != int(value)):
                raise ConfigError(f"agent.{name} takes whole numbers, not {value}.")
        corners = {i / max(len(given) - 1, 1) for given in self._values.values() for i in range(len(given))}
        self.follow(0.0)
        first, idle = leaves((self._agent, buffer)), self._agent.idle_keys()
        for done in sorted(corners, reverse=True):
            self.follow(done)
            idle = {name: why for name, why in self._agent.idle_keys().items() if name in idle}
            for path, leaf in leaves((self._agent, buffer)).items():
                changes = isinstance(leaf.value, Real) and path in first and leaf.value != first[path].value
                if changes and leaf.is_attribute:
                    marked = vars(leaf.owner).get(SCHEDULED, ())
                    vars(leaf.owner)[SCHEDULED] = tuple(sorted({*marked, leaf.key}))
        for name in idle.keys() & self._values.keys():
            raise ConfigError(f"agent.{name} has no effect {idle[name]}.")

    def follow(self, done: float) -> None:
        """Sets each key for the share `done` of the run."""
        if self._paths and not self._present:  # Loading a checkpoint replaces a torch optimiser's dicts.
            held = leaves(self._agent)
            self._copies = {name: [held[path] for path in paths] for name, paths in self._paths.items()}
            self._watched = [
                (name, path, held[path])
                for name, paths in self._paths.items()
                for path in paths
                if _is_users(self._agent, path)
            ]
        for name, path, copy in self._watched if self._present else ():
            if copy.now != self._present[name]:
                raise ConfigError(
                    f"schedules.{name} sets the agent's {path}, which starts as agent.{name}, and other code "
                    f"has changed it too. Start it from a constant, and read self.{name} where it is used."
                )
        for name, given in self._values.items():
            if (value := self._typed(name, through(given, done))) != self._present.get(name):
                if name not in self._present and self._agent.can_change(shape := f"{name}_schedule"):
                    self._agent.set_key(shape, "constant", forced=True)
                self._present[name] = value
                if name in self._declared:
                    self._agent.set_key(name, value, forced=True)
                for copy in self._copies.get(name, ()):
                    copy.set(value)

    def row(self) -> dict[str, float]:
        """The values of the latest round."""
        return {f"schedule/{name}": value for name, value in self._present.items()}


def _is_users(agent: Agent, path: str) -> bool:
    """Whether the innermost module on the path is of a user's class."""
    around = [module for name, module in agent.named_modules() if not name or path.startswith(f"{name}.")]
    return not is_shipped(type(around[-1]).__module__)


def _refuse_fixed(name: str, keys: Mapping[str, Any], can_change: bool) -> None:
    numeric = [key for key, value in keys.items() if not isinstance(value, (bool, str, list, tuple, dict))]
    if name not in keys and not can_change:
        raise ConfigError(f"schedules.{name} names no key of the agent. {suggestion(name, numeric)}")
    if name in keys and name not in numeric:
        raise ConfigError(
            f"schedules.{name} cannot be followed, as agent.{name} is not a number. Leave it out."
        )
    if not can_change:
        raise ConfigError(
            f"schedules.{name} cannot be followed: agent.{name} sets a shape or a starting value, and cannot "
            "change once the agent is built. Leave it out."
        )


def _check_replaced(name: str, first: float, keys: Mapping[str, Any], typed: set[str]) -> None:
    """A schedule takes the place of `agent.NAME`, and of a file's `agent.NAME_schedule`."""
    if f"agent.{name}" in typed and keys[name] != first:
        log.warning("schedules.%s takes the place of agent.%s=%s.", name, name, keys[name])
    shape = keys.get(key := f"{name}_schedule", "constant")
    if shape == ADAPTIVE or (shape != "constant" and f"agent.{key}" in typed):
        raise ConfigError(
            f"schedules.{name} and agent.{key}={shape} would both set agent.{name}. Leave out the first, "
            f"or give agent.{key}=constant."
        )


def _is_whole(
    kind: Any, name: str, usual: Mapping[str, Any], keys: Mapping[str, Any], values: Sequence[float]
) -> bool:
    """By the key's annotation. Without one, whether its default and its values are all integers.

    Values that stay within -1 to 1 are a weight's, as in `weight=1` with the schedule [1,0].
    """
    for base in getattr(kind, "__mro__", [kind]):
        function = vars(base).get("__init__") if isinstance(base, type) else base
        parameter = inspect.signature(function).parameters.get(name) if inspect.isfunction(function) else None
        if parameter is not None and parameter.annotation is not parameter.empty:
            words = set(re.findall(r"\w+", str(parameter.annotation)))
            if words & {"int", "Count", "Whole", "float"}:
                return "float" not in words
    default = usual.get(name, inspect.Parameter.empty)
    default = keys.get(name) if default in (None, inspect.Parameter.empty) else default
    return all(type(value) is int for value in (default, *values)) and max(map(abs, values)) > 1
