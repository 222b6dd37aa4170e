"""Giving other keys to an agent that has loaded a checkpoint, which would put the old values back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from rl.config.agents import constructor_keys
from rl.config.key_trials import copies_of_key, differing, trial_agent
from rl.config.nodes import Config, located, unwrapped
from rl.core.agent import Agent
from rl.core.changes import Keyed, is_plain
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
from rl.state.leaves import Leaf, leaves, same
from rl.system.authorship import is_shipped

_ABSENT = object()


class UnchangeableError(ConfigError):
    """Its text is the keys, and the reason why they cannot change."""


class KeyChanges:
    """Compares the agent as `config` builds it with the agent as `before` built it, which was saved.

    `before` has the earlier `agent` and `optimizer` nodes. `typed` names the agent's keys that are assigned
    even if the two agree, since a callback may have changed them. `unscheduled` has the schedules that end.
    """

    def __init__(
        self,
        config: Config,
        before: Config,
        spec: EnvSpec,
        seed: int,
        typed: Collection[str],
        unscheduled: Mapping[str, Sequence[float]],
    ) -> None:
        self._config, self._before, self._spec, self._seed = config, before, spec, seed
        self._changed = [
            (section, name)
            for section, node in before.items()
            for name in node | config[section]
            if node.get(name, _ABSENT) != config[section].get(name, _ABSENT)
        ]
        self._new = new = self._built([])
        self._leaves = leaves(new)
        self._unseeded = set(differing(self._leaves, leaves(self._built([]))))
        target = located(config["agent"]["_target_"], "agent")
        keys = constructor_keys(unwrapped(target))[0] | getattr(target, "keywords", {}) | config["agent"]
        names = {name for section, name in self._changed if section == "agent"}
        names |= {name for name in typed if not _is_trained(new, name)}
        names |= {*unscheduled, *(f"{name}_schedule" for name in unscheduled)}
        self._assigned = {
            name: built if keys[name] is None and is_plain(built := getattr(new, name, None)) else keys[name]
            for name in sorted(names & keys.keys())
            if new.can_change(name)
        }
        try:
            self._paths = self._differences(self._changed)
        except UnchangeableError:
            for one in self._changed:  # Name one key, if one alone is to blame.
                self._refuse_alone(one)
            raise
        for name, values in unscheduled.items() if not is_shipped(unwrapped(target).__module__) else ():
            self._paths += copies_of_key(config, spec, name, [v for v in values if v != keys.get(name)])

    def _built(self, as_before: list[tuple[str, str]]) -> Agent:
        nodes = {section: dict(self._config[section]) for section in self._before}
        for section, name in as_before:
            nodes[section][name] = self._before[section].get(name, _ABSENT)
        nodes = {key: {n: v for n, v in node.items() if v is not _ABSENT} for key, node in nodes.items()}
        agent = trial_agent(self._config | nodes, self._spec, self._seed)
        agent.state_dict()  # This builds the optimisers' steps.
        return agent

    def _refuse_alone(self, key: tuple[str, str]) -> None:
        try:
            self._differences([key])
        except UnchangeableError:
            raise
        except ConfigError:  # The key's old value does not suit the others' new ones.
            return

    def _differences(self, keys: list[tuple[str, str]]) -> list[str]:
        """The paths at which these keys leave their values, other than those that an assignment reaches."""
        old = self._built(keys)
        there, here = _shapes(old), _shapes(self._new)
        for name in (name for name in there | here if there.get(name) != here.get(name)):
            was, now = there.get(name, "absent"), here.get(name, "absent")
            raise _refusal(keys, f"{name} is {was} in the checkpoint, and would be {now}")
        known = leaves(old).keys() | self._leaves.keys()  # An assignment may add attributes of its own.
        self._assign(old)
        as_old = {path: leaf for path, leaf in leaves(old).items() if path in known}
        paths = [path for path in differing(as_old, self._leaves) if path not in self._unseeded]
        differ = {id(as_old[path].value) for path in paths if path in as_old}
        for name in (name for name, parameter in old.named_parameters() if id(parameter) in differ):
            raise _refusal(keys, f"it sets only the start of {name}, which has been trained since")
        return paths

    def _assign(self, agent: Agent) -> None:
        for name, value in self._assigned.items():
            if agent.can_change(name):
                agent.set_key(name, value, forced=True)

    def apply(self, agent: Agent) -> None:
        """Call this once `agent`, which was built from `config`, has loaded the checkpoint."""
        self._assign(agent)
        held = leaves(agent)
        for path in self._paths:
            leaf, wanted = held.get(path), self._leaves.get(path)
            if (leaf or wanted) and not (leaf and wanted and _take(leaf, wanted.value)):
                raise _refusal(self._changed, f"the checkpoint's {path} cannot take the new value")


def _take(leaf: Leaf, value: Any) -> bool:
    """Whether the leaf has the value, or could be given it."""
    if torch.is_tensor(leaf.value) and torch.is_tensor(value):
        value = value.to(leaf.value.device)
    return same(leaf.value, value) or leaf.replace(value)


def _is_trained(agent: Agent, name: str) -> bool:
    each = (module.changeable_keys() for module in agent.modules() if isinstance(module, Keyed))
    return any(name in keys and keys[name].trained for keys in each)


def _shapes(agent: Agent) -> dict[str, str]:
    return {
        name: f"of shape {list(value.shape)}" if torch.is_tensor(value) else "present"
        for name, value in agent.state_dict().items()
    }


def _refusal(keys: list[tuple[str, str]], why: str) -> UnchangeableError:
    return UnchangeableError(f"{', '.join(map('.'.join, keys))}: {why}")
