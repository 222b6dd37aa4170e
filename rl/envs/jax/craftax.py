"""Craftax and Craftax-Classic (Matthews et al., 2024)."""

import dataclasses
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from gymnasium import spaces

from rl.core import checks
from rl.core.errors import ArgumentError
from rl.envs.jax import JaxSimulator
from rl.envs.jax.packages import importing

_TASKS = [f"Craftax{game}-{view}-v1" for game in ("-Classic", "") for view in ("Symbolic", "Pixels")]


class Craftax(JaxSimulator):
    """`kwargs` are fields of the game's `EnvParams` or `StaticEnvParams`."""

    def __init__(
        self, task: str, num_envs: int, device: torch.device, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._pixels = "Pixels" in checks.one_of("task", task, _TASKS)
        with importing("env=craftax", "craftax"):
            import jax
            from craftax.craftax_env import make_craftax_env_from_name

            from rl.envs.jax.dlpack import jax_device

            constants = import_module(f"craftax.craftax{'_classic' * ('Classic' in task)}.constants")
        with jax.default_device(jax_device(device)):
            game = make_craftax_env_from_name(task, auto_reset=False)
            self._params, static = _changed([game.default_params, game.static_env_params], kwargs or {})
            self._game = type(game)(static)
        self.max_episode_steps = checks.whole("kwargs.max_timesteps", self._params.max_timesteps)
        self.action_space = spaces.Discrete(self._game.num_actions)
        self._achievements = {
            f"Achievements/{each.name.lower()}": each.value for each in constants.Achievement
        }
        self.log_info = list(self._achievements)
        super().__init__(num_envs, device)

    def start(self, key: Any) -> tuple[Any, Any]:
        observation, state = self._game.reset_env(key, self._params)
        return state, self._observed(observation)

    def advance(self, key: Any, state: Any, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, state, reward, _, info = self._game.step_env(key, state, action, self._params)
        # The game's `done` includes its time limit. What would also end it under a later limit terminates.
        terminated = self._game.is_terminal(state, self._params.replace(max_timesteps=state.timestep + 1))
        # The game reports its achievements only when it is done, and an evaluation may end before that.
        info |= {name: 100.0 * state.achievements[index] for name, index in self._achievements.items()}
        return state, self._observed(observation), reward, terminated, info

    def _observed(self, observation: Any) -> Any:
        """Pixels become bytes, so that they count as an image."""
        return (observation * 255).round().clip(0, 255).astype("uint8") if self._pixels else observation


def _changed(groups: list[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    owners = {field.name: n for n, group in enumerate(groups) for field in dataclasses.fields(group)}
    for name, value in kwargs.items():
        owner = owners[checks.one_of("kwargs' key", name, owners)]
        default, value = getattr(groups[owner], name), tuple(value) if isinstance(value, list) else value
        if isinstance(default, tuple) and not (isinstance(value, tuple) and len(value) == len(default)):
            raise ArgumentError(f"kwargs.{name} must be a list like {list(default)}, not {value!r}.")
        if check := {bool: checks.flag, int: checks.at_least(0), float: checks.number}.get(type(default)):
            value = check(f"kwargs.{name}", value)
        groups[owner] = groups[owner].replace(**{name: value})
    return groups
