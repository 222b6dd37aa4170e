"""`vec=gpu`: envs that are batched in torch and never leave the run's device."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.core import checks
from rl.core.agent import Accelerate
from rl.core.envs import TensorEnvs
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, refuse_non_finite
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.system.random_streams import restore_generator


def make_device_envs(
    env: Callable[..., Any], device: torch.device, num_envs: int, stagger: bool = False
) -> TensorEnvs:
    """`env` makes a `TorchEnv` or a `TorchSimulator`."""
    num_envs, target = checks.whole("num_envs", num_envs), getattr(env, "target", env)
    if inspect.isclass(target) and issubclass(target, TorchSimulator):
        return SimulatorEnvs(env(num_envs=num_envs, device=device), num_envs, device)
    with device:
        rules = env()
    if not isinstance(rules, TorchEnv):
        raise ConfigError(f"env.batched must name a TorchEnv or TorchSimulator, not {type(rules).__name__}.")
    return AutoresetEnvs(rules, num_envs, device, checks.flag("stagger", stagger))


class _DeviceEnvs:
    restarts = 0

    def __init__(self, env: TorchEnv | TorchSimulator, num_envs: int, device: torch.device) -> None:
        self.spec = EnvSpec(env.observation_space, env.action_space, num_envs)
        if isinstance(env, TorchEnv) and (count := len(env.agents)):
            team = Team(env.agents, (env.observation_space,) * count, (env.action_space,) * count)
            self.spec = EnvSpec.of_team(team, num_envs, env.state_space)
        self._device = device
        dtypes = self.spec.observation_dtypes | self.spec.state_dtypes
        self._dtypes = {name: getattr(torch, kind.name) for name, kind in dtypes.items()}
        self._no = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._steps = 0

    def _tensors(
        self, observations: Any, rewards: Tensor, terminated: Tensor, truncated: Tensor, first: Tensor
    ) -> Tensors:
        step = {"rewards": rewards.float(), "terminated": terminated, "truncated": truncated, "first": first}
        for (name, dtype), part in zip(
            self._dtypes.items(), self.spec.layout.split(observations), strict=True
        ):
            step[name] = part.to(dtype)
        return {name: field.unsqueeze(1) for name, field in step.items()}

    def _checked(self, step: Tensors) -> Tensors:
        """Broadcasting would let a wrong shape through in silence."""
        for name, field in step.items():
            leaf = self.spec.observation_fields.get(name) or self.spec.state_fields.get(name)
            by_agent = self.spec.team is not None and name not in self.spec.state_fields
            agents, found = ((self.spec.num_agents,), field.shape) if by_agent else ((), field[:, 0].shape)
            wanted = (self.spec.num_envs, *agents, *((leaf and leaf.space.shape) or ()))
            if found != wanted:
                raise ConfigError(f"The batched env's {name} must have shape {wanted}, not {tuple(found)}.")
        return step

    def check(self, rows: Tensors) -> None:
        self._checked({name: field[-1] for name, field in rows.items()})
        if not sum(field.sum() for field in rows.values() if field.is_floating_point()).isfinite():  # type: ignore[union-attr]
            refuse_non_finite(rows, self._steps + 1 - len(rows["first"]))


class AutoresetEnvs(_DeviceEnvs):
    """A `TorchEnv` with Gymnasium's next-step autoreset, done by masks.

    With `stagger`, each first episode is cut short by a random amount. Otherwise all sub-envs
    would share one clock, and a short rollout would see only one phase of an episode.
    """

    def __init__(self, rules: TorchEnv, num_envs: int, device: torch.device, stagger: bool) -> None:
        super().__init__(rules, num_envs, device)
        self._rules, self._stagger = rules, stagger
        self._generator, self._host_generator = torch.Generator(device), np.random.default_rng(0)
        self._limit = rules.max_episode_steps or 2**31 - 1

    def _uniforms(self, count: int) -> Tensor:
        """[count, env], so that each of an env's draws is one dense column once transposed."""
        shape = (count, self.spec.num_envs)
        if self._device.type == "cpu":  # Torch's generator would take a third of a step.
            return torch.from_numpy(self._host_generator.random(shape, np.float32))
        return torch.rand(shape, generator=self._generator, device=self._device)

    def reset(self, seeds: list[int]) -> Tensors:
        self._generator.manual_seed(seeds[0])
        self._host_generator = np.random.default_rng(seeds[0])
        self._state = self._rules.start(self._uniforms(self._rules.num_uniforms).T)
        spread = (self._rules.max_episode_steps or 0) * self._stagger
        self._clocks, self._finished = (self._uniforms(1)[0] * spread).int(), self._no
        rewards = self._no.unsqueeze(1).expand(-1, self.spec.num_agents) if self.spec.team else self._no
        return self._checked(self._observed(self._state, rewards, self._no, self._no, ~self._no))

    def _observed(
        self, state: Tensors, rewards: Tensor, terminated: Tensor, truncated: Tensor, first: Tensor
    ) -> Tensors:
        spec, observations = self.spec, self._rules.observe(state)
        if spec.team is None:
            return self._tensors(observations, rewards, terminated, truncated, first)
        flags = {"terminated": terminated, "truncated": truncated, "first": first}
        flags["alive"] = ~(terminated | truncated)
        step = {name: flag.unsqueeze(1).repeat(1, spec.num_agents) for name, flag in flags.items()}
        states = spec.state_layout.split(self._rules.global_state(state, observations))
        parts = *spec.layout.split(observations), *(part.unsqueeze(1) for part in states)
        step |= {
            name: part.to(dtype) for (name, dtype), part in zip(self._dtypes.items(), parts, strict=True)
        }
        return step | {"rewards": rewards.float()}

    def step(self, env_actions: Tensor) -> Tensors:
        self._steps += 1
        self._state, self._clocks, self._finished, step = self._advance(
            self._state, self._clocks, self._finished, env_actions, self._uniforms(self._rules.num_uniforms)
        )
        return step

    def _advance(
        self, state: Tensors, clocks: Tensor, finished: Tensor, actions: Tensor, uniforms: Tensor
    ) -> tuple[Tensors, Tensor, Tensor, Tensors]:
        # A sub-env either starts or advances, so the two can share the draws.
        fresh, actions = self._rules.start(uniforms.T), actions if self.spec.team else actions[:, 0]
        moved, rewards, terminated = self._rules.advance(state, actions, uniforms.T)
        state = {
            name: torch.where(finished.view(-1, *[1] * (field.ndim - 1)), field, moved[name])
            for name, field in fresh.items()
        }
        clocks = (clocks + 1).masked_fill(finished, 0)
        terminated, truncated = terminated & ~finished, clocks >= self._limit
        rewards = rewards.masked_fill(finished.unsqueeze(1) if self.spec.team else finished, 0)
        step = self._observed(state, rewards, terminated, truncated, finished)
        return state, clocks, terminated | truncated, step

    def accelerate(self, wrap: Accelerate) -> None:
        self._advance = wrap(self._advance)  # type: ignore[method-assign]

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "state": self._state,
            "clocks": self._clocks,
            "finished": self._finished,
            "generator": self._generator.get_state(),
            "host_generator": self._host_generator.bit_generator.state,
        }

    def restore(self, state: dict[str, Any], seeds: list[int]) -> bool:
        self._steps = state["steps"]
        self._state = {name: field.to(self._device) for name, field in state["state"].items()}
        self._clocks, self._finished = state["clocks"].to(self._device), state["finished"].to(self._device)
        restore_generator(self._generator, state["generator"])
        self._host_generator.bit_generator.state = state["host_generator"]
        return True

    def close(self) -> None:
        pass


class SimulatorEnvs(_DeviceEnvs):
    """A `TorchSimulator`. It shows no last observation, so the step into a time-out is masked."""

    def __init__(self, simulator: TorchSimulator, num_envs: int, device: torch.device) -> None:
        super().__init__(simulator, num_envs, device)
        self._simulator: Any = simulator
        self._spare_seeds: list[int] | None = None

    def reset(self, seeds: list[int]) -> Tensors:
        self._spare_seeds = None
        no, observations = self._no, self._simulator.reset(seeds[0])
        return _copied(self._checked(self._tensors(observations, no, no, no, ~no)))

    def step(self, env_actions: Tensor) -> Tensors:
        self._steps += 1
        if self._spare_seeds is not None:
            return self.reset(self._spare_seeds)
        observations, rewards, terminated, truncated = self._simulator.step(env_actions[:, 0])
        terminated, truncated = terminated.bool(), truncated.bool()
        return _copied(self._tensors(observations, rewards, terminated, truncated, terminated | truncated))

    def accelerate(self, wrap: Accelerate) -> None:
        """The simulator's speed is its own affair."""

    def state_dict(self) -> dict[str, Any]:
        saves = hasattr(self._simulator, "state_dict") and self._spare_seeds is None
        return {"steps": self._steps, "state": self._simulator.state_dict() if saves else None}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> bool:
        self._steps = state["steps"]
        if state["state"] is None:
            self._spare_seeds = seeds
            return False
        self._simulator.reset(seeds[0])
        self._simulator.load_state_dict(state["state"])
        return True

    def close(self) -> None:
        self._simulator.close()


class EnvsOnHost:
    """Batched envs for the evaluator, which acts on the CPU. A simulator may need its device."""

    def __init__(self, env: Callable[..., Any], device: torch.device, num_envs: int) -> None:
        self._envs, self._device = make_device_envs(env, device, num_envs), device
        self.spec, self.close = self._envs.spec, self._envs.close

    def reset(self, seeds: list[int]) -> Tensors:
        return {name: field.cpu() for name, field in self._envs.reset(seeds).items()}

    def step(self, env_actions: Tensor) -> Tensors:
        return {name: field.cpu() for name, field in self._envs.step(env_actions.to(self._device)).items()}


def _copied(step: Tensors) -> Tensors:
    """Simulators write each step into the same tensors."""
    return {name: field.clone() for name, field in step.items()}
