"""A trained policy for one env at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl.core.agent import Policy
from rl.core.layout import MisfitError
from rl.core.roles import picked, with_only
from rl.core.spaces import MASK
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.nets.actions import ActionMask
from rl.nets.preprocessor import Preprocessor
from rl.state.probes import Probe


def acting_spec(policy: Policy, spec: EnvSpec) -> EnvSpec:
    """The spec with only the entries that the policy reads: its preprocessors', and an action mask."""
    each = [module.entries for module in policy.modules() if isinstance(module, Preprocessor)]
    if not each or None in each:
        return with_only(spec, None)
    keys = [key for entries in each for key in entries or ()]
    is_masked = bool(spec.team) or any(isinstance(module, ActionMask) for module in policy.modules())
    return with_only(spec, list(dict.fromkeys(keys + [MASK] * is_masked)))


class SavedPolicy:
    """Maps one raw observation to one deterministic action. Its normalisers are frozen.

    For a team it maps a dict with the observations of the agents that act to a dict of their actions.
    Its `spec` and `observation_space` have only the actor's entries. A call ignores any others.
    """

    def __init__(
        self,
        module: Policy,
        spec: EnvSpec,
        env_steps: int,
        wrappers: Sequence[str] = (),
        probe: Probe | None = None,
    ) -> None:
        self.module = module.requires_grad_(False).eval()
        spec = acting_spec(module, spec)
        self.spec, self.probe = spec, probe
        self.observation_space, self.action_space = spec.observation_space, spec.action_space
        if team := spec.team:
            self.observation_space = spaces.Dict(list(zip(team.agents, team.observation_spaces, strict=True)))
            self.action_space = spaces.Dict(list(zip(team.agents, team.action_spaces, strict=True)))
        self.env_steps = env_steps  # How long the policy had trained.
        self.wrappers = list(wrappers)  # Innermost first. Observations must have passed through them.
        self.generator: torch.Generator | None = None  # With one, actions are sampled, as for a video.
        self.reset()

    @property
    def expects(self) -> str:
        after = f", from the env inside {' inside '.join(self.wrappers)}" if self.wrappers else ""
        return f"one observation of {self.observation_space}{after}"

    def reset(self) -> None:
        """Call at the start of each episode; it clears the policy's memory, if it has one."""
        self._carry, self._first = self.module.initial_carry((1, self.spec.num_agents)), True

    def __call__(self, observation: Any, infos: Mapping[Any, Any] | None = None) -> Any:
        """`infos` is for a team whose action masks come in them."""
        spec = self.spec
        if spec.team:
            return self._for_team(spec.team, observation, infos)
        if spec.actor_keys is not None:
            observation = picked(observation, spec.observation_space)
        try:
            parts = spec.layout.split(spec.layout.checked(observation))
        except MisfitError as misfit:
            raise ValueError(f"The policy takes {self.expects}, and observation{misfit}.") from None
        actions = self._actions([np.asarray(part)[None] for part in parts], [True])
        if spec.action_layout.nested:
            return spec.action_layout.from_flat(actions[0])
        action = actions[0].astype(spec.action_space.dtype)
        return action if isinstance(self.action_space, spaces.Discrete) else np.asarray(action)

    def _for_team(self, team: Team, observations: Any, infos: Mapping[Any, Any] | None) -> dict[Any, Any]:
        if not isinstance(observations, Mapping) or observations.keys() - set(team.agents):
            raise ValueError(f"The policy takes a dict of observations by agent: {list(team.agents)}.")
        if team.masks_in_infos and infos is None:
            raise ValueError("This env's action masks are in its infos. Call policy(observations, infos).")
        if self.spec.actor_keys is not None:
            own = dict(zip(team.agents, team.observation_spaces, strict=True))
            observations = {agent: picked(each, own[agent]) for agent, each in observations.items()}
        try:
            parts = team.packed(observations, infos or {})
        except MisfitError as misfit:
            raise ValueError(f"The policy takes one env's observations, and observations{misfit}.") from None
        return team.unpacked(
            self._actions(parts, [agent in observations for agent in team.agents]), observations
        )

    def _actions(self, parts: list[np.ndarray], alive: list[bool]) -> np.ndarray:
        """Each part of the observation is [agent, ...], and so is the result."""
        step = {
            name: torch.from_numpy(np.asarray(part, dtype)[None])
            for (name, dtype), part in zip(self.spec.observation_dtypes.items(), parts, strict=True)
        }
        step |= {"alive": torch.tensor([alive]), "first": torch.tensor([[self._first] * len(alive)])}
        self._first = False
        noise = None if self.generator is None else self.module.noise((1, len(alive)), self.generator)
        _, actions, self._carry = self.module.advance(step, self._carry, noise)
        return actions.numpy()[0]
