"""`share_parameters=false`: a whole learner for each agent of a team.

Nothing is pooled, neither weights nor normalisers nor gradient clipping, so agents may oppose one
another, earn on different scales and act in different kinds of space.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad

from rl.agents.off_policy import ReplayAgent
from rl.core.agent import Accelerate, Agent, Buffer, Policy, Progress
from rl.core.changes import Key, is_plain
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Windows, mean_metrics
from rl.core.spec import EnvSpec


class SeparatePolicies(Policy):
    """One policy for each agent. Actions of mixed kinds are joined as float64, padded to one width."""

    def __init__(self, policies: list[Policy], specs: list[EnvSpec], mixed: bool) -> None:
        super().__init__()
        self.members, self._policies, self._mixed = nn.ModuleList(policies), policies, mixed
        generator = torch.Generator(torch.get_default_device())
        self._noises = [tuple(policy.noise((), generator).shape) for policy in policies]
        self._widths = [math.prod(spec.action_space.shape or ()) for spec in specs]
        self._choices = [not hasattr(spec.action_space, "low") for spec in specs]

    def share(self, fields: Tensors, slot: int, axis: int) -> Tensors:
        """One agent's slice of steps or rows, in the form that its learner expects."""
        own = {n: f if n.partition("[")[0] == "state" else f.narrow(axis, slot, 1) for n, f in fields.items()}
        if self._mixed and "actions" in own:
            actions = own["actions"][..., : self._widths[slot]]
            own["actions"] = actions.long() if self._choices[slot] else actions.float()
        return own

    def _together(self, actions: list[Tensor]) -> Tensor:
        if self._mixed:
            flat = [own.reshape(*own.shape[:2], -1).double() for own in actions]
            actions = [pad(own, (0, max(self._widths) - own.shape[-1])) for own in flat]
        return torch.cat(actions, 1)

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        noises = [policy.noise(shape[:-1], generator) for policy in self._policies]
        return torch.cat([noise.flatten(len(shape) - 1) for noise in noises], -1)

    def initial_carry(self, shape: tuple[int, ...]) -> Tensors:
        return _joined([policy.initial_carry((*shape[:-1], 1)) for policy in self._policies], len(shape) - 1)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        noises = None if noise is None else noise.split([math.prod(shape) for shape in self._noises], -1)
        actions, carries = [], []
        for slot, policy in enumerate(self._policies):
            own = noises[slot].reshape(-1, 1, *self._noises[slot]) if noises else None
            chosen, kept = policy.act(self.share(step, slot, 1), self.share(carry, slot, 1), own)
            actions.append(chosen)
            carries.append(kept)
        return self._together(actions), _joined(carries, 1)

    def env_actions(self, actions: Tensor) -> Tensor:
        shares = (self.share({"actions": actions}, slot, 1)["actions"] for slot in range(len(self._policies)))
        return self._together(
            [policy.env_actions(own) for policy, own in zip(self._policies, shares, strict=True)]
        )

    def annotations(self, rows: Tensors) -> Tensors:
        each = [policy.annotations(self.share(rows, slot, 2)) for slot, policy in enumerate(self._policies)]
        if self._mixed and "distribution" in each[0]:
            width = max(own["distribution"].shape[-1] for own in each)
            for own in each:
                own["distribution"] = pad(own["distribution"], (0, width - own["distribution"].shape[-1]))
        return _joined(each, 2)


def _joined(parts: list[Tensors], axis: int) -> Tensors:
    return {name: torch.cat([part[name] for part in parts], axis) for name in parts[0]}


class _Separate(Agent):
    policy: SeparatePolicies
    trains_teams = True

    _agents: list[Any]

    def _join(self, agents: list[Any], policy: SeparatePolicies, names: list[str]) -> None:
        self._names, self._agents, self.members, self.policy = names, agents, nn.ModuleList(agents), policy
        self.needs, self.info_keys = agents[0].needs, agents[0].info_keys

    def declare_keys(self, given: Mapping[str, Any], own: Collection[str] = ()) -> None:
        """Assigning a key, or a plain attribute of the learners' class, then sets it on every learner."""
        for agent in self._agents:
            agent.declare_keys(given, own)
        first = self._agents[0]
        shown = {n: v for n, v in vars(first).items() if is_plain(v) and n[0] != "_" and n != "training"}
        vars(self).update(shown, _key_names=tuple(sorted({*first._key_names, *shown})))

    def changeable_keys(self) -> dict[str, Key]:
        return {}

    def idle_keys(self) -> dict[str, str]:
        """The keys that are idle in every learner."""
        each = [agent.idle_keys() for agent in self._agents]
        return {name: why for name, why in each[0].items() if all(name in own for own in each)}

    def overwritten_keys(self) -> list[str]:
        return list(self._agents[0].overwritten_keys())

    def can_change(self, name: str) -> bool:
        return all(agent.can_change(name) for agent in self._agents)

    def leave_to_schedule(self, name: str) -> None:
        for agent in self._agents:
            agent.leave_to_schedule(name)

    def set_key(self, name: str, value: Any, forced: bool = False) -> None:
        for agent in self._agents:
            agent.set_key(name, value, forced) if name in agent._key_names else setattr(agent, name, value)
        if name in vars(self):
            vars(self)[name] = getattr(self._agents[0], name)
        self.needs = self._agents[0].needs

    def _named(self, each: list[Tensors]) -> Tensors:
        pairs = zip(self._names, each, strict=True)
        return mean_metrics(each) | {f"{key}/{name}": v for name, own in pairs for key, v in own.items()}

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        for agent in self._agents:
            agent.accelerate(wrap)


class SeparateAgents(_Separate):
    """On-policy learners, each with its own part of the round."""

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        each = []
        for slot, agent in enumerate(self._agents):
            own = SimpleNamespace(rollout=self.policy.share(buffer.rollout, slot, 2))
            each.append(agent.learn(own, progress))
        return self._named(each)


class SeparateReplayAgents(_Separate, ReplayAgent):
    """Replay learners with one schedule, each with its own part of the same batches."""

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        metrics = super().learn(buffer, progress)
        for key in ("gamma", "n_step"):
            if any(getattr(agent.needs, key) != getattr(self.replay.needs, key) for agent in self._agents):
                raise ConfigError(
                    f"agent.{key} cannot differ among a team's replay learners, which share one buffer. "
                    f"Set run.agent.{key}, which reaches them all."
                )
        return metrics

    def observe(self, rows: Tensors) -> None:
        for slot, agent in enumerate(self._agents):
            agent.observe(self.policy.share(rows, slot, 2))

    def learn_from(self, batch: Any, number: int) -> tuple[Tensor | None, Tensors]:
        results = [a.learn_from(self._share(batch, slot), number) for slot, a in enumerate(self._agents)]
        errors = [own.reshape(len(own), -1) for own, _ in results if own is not None]
        return torch.cat(errors, 1) if errors else None, self._named([metrics for _, metrics in results])

    def _share(self, batch: Any, slot: int) -> Any:
        axis = 2 if isinstance(batch, Windows) else 1
        own: dict[str, Any] = {}
        for name, part in batch._asdict().items():
            if isinstance(part, dict):
                own[name] = self.policy.share(part, slot, axis)
            elif axis == 1 or name not in ("stored", "weights"):
                own[name] = self.policy.share({name: part}, slot, axis)[name]
        if axis == 1:  # Rescale the weights from the team's share of valid samples to this agent's.
            real = (batch.weights > 0).float()
            own["weights"] = own["weights"] * real.mean() / real[:, slot].mean().clamp_min(1 / len(real))
        return batch._replace(**own)

    def explore(self, progress: Progress) -> Tensors:
        return mean_metrics([agent.explore(progress) for agent in self._agents])


def separate_agents(make: Callable[..., Any], spec: EnvSpec) -> Agent:
    """`make(spec=...)` builds one learner."""
    assert spec.team is not None
    own = spec.team.action_spaces if spec.team.mixed else [spec.action_space] * spec.num_agents
    specs = [dataclasses.replace(spec, action_space=space, num_agents=1) for space in own]
    agents = [make(spec=each) for each in specs]
    team: _Separate
    if agents[0].needs.on_policy:
        team = SeparateAgents()
    elif type(agents[0]).learn is ReplayAgent.learn:
        team = SeparateReplayAgents(agents[0].replay)
        for agent in agents:
            agent.replay = team.replay
    else:
        raise ConfigError(
            f"agent.share_parameters=false has one replay loop for all, and {type(agents[0]).__name__} has "
            "a `learn` of its own. Move that work to `learn_from`, `observe` or `explore`."
        )
    team._join(
        agents, SeparatePolicies([agent.policy for agent in agents], specs, spec.team.mixed), spec.agents
    )
    return team
