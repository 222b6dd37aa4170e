"""A trained policy for one env at a time."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl.core.agent import Policy
from rl.core.layout import MisfitError
from rl.core.spec import EnvSpec


class SavedPolicy:
    """Maps one raw observation to one deterministic action. Its normalisers are frozen."""

    def __init__(self, module: Policy, spec: EnvSpec, env_steps: int) -> None:
        self.module = module.requires_grad_(False)
        self.spec = spec
        self.observation_space, self.action_space = spec.observation_space, spec.action_space
        self.env_steps = env_steps  # How long it had been trained.
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode; it clears the policy's memory, if it has one."""
        self._carry = self.module.initial_carry((1, 1))

    def __call__(self, observation: Any) -> Any:
        spec = self.spec
        try:
            parts = spec.layout.split(spec.layout.checked(observation))
        except MisfitError as misfit:
            raise ValueError(f"The policy takes one observation, and observation{misfit}.") from None
        step = {
            name: torch.from_numpy(np.asarray(part, dtype)[None, None])
            for (name, dtype), part in zip(spec.observation_dtypes.items(), parts, strict=True)
        }
        actions, self._carry = self.module.act(step, self._carry, None)
        action = self.module.env_actions(actions).numpy()[0, 0].astype(self.action_space.dtype)
        return action if isinstance(self.action_space, spaces.Discrete) else np.asarray(action)
