"""`vec=gpu`: envs that are batched in torch and never leave the run's device."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.compile.accelerator import Scan, as_scan
from rl.core import checks
from rl.core.agent import Accelerate
from rl.core.envs import InfoShapes, TensorEnvs
from rl.core.errors import ConfigError
from rl.core.outcomes import Outcome
from rl.core.rows import Tensors, refuse_non_finite
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.envs.layers import time_limit
from rl.state.env_streams import Streams
from rl.state.random_streams import restore_generator
from rl.vec.masked_rewards import MaskedRewards
from rl.vec.snapshots.attributes import Attributes, differences, scan
from rl.vec.snapshots.calls import FIX, Touched, find_method, listed, not_restored


def make_device_envs(
    env: Callable[..., Any], device: torch.device, num_envs: int, stagger: bool = False
) -> TensorEnvs:
    """`env` makes a `TorchEnv` or a `TorchSimulator`."""
    num_envs, target = checks.whole("num_envs", num_envs), getattr(env, "target", env)
    simulates = inspect.isclass(target) and issubclass(target, TorchSimulator)
    make = partial(env, num_envs=num_envs, device=device) if simulates else partial(_rules, env, device)
    if device.type == "cuda":
        torch.cuda.init()  # So that its stream is among the env's own.
    with Streams() as streams:
        made: Any = make()
    # No seed is known yet. So if the constructor drew, the first seed builds the env again.
    again = make if streams.used() else None
    if simulates:
        return SimulatorEnvs(made, num_envs, device, again)
    return AutoresetEnvs(made, num_envs, device, checks.flag("stagger", stagger), again)


def _rules(env: Callable[..., Any], device: torch.device) -> TorchEnv:
    with device:
        rules = env()
    if not isinstance(rules, TorchEnv):
        raise ConfigError(f"env.batched must name a TorchEnv or TorchSimulator, not {type(rules).__name__}.")
    return rules


class _DeviceEnvs:
    """`again` builds the env anew, once its seed is known."""

    restarts = 0
    outcomes: dict[int, Outcome] = {}  # noqa: RUF012  They have no infos.
    outcome_keys: Sequence[str] = ()

    def __init__(
        self,
        env: TorchEnv | TorchSimulator,
        num_envs: int,
        device: torch.device,
        again: Callable[[], Any] | None,
    ) -> None:
        self._env: Any = env
        self._again, self._streams = again, Streams()
        self._first_seed: int | None = None
        self._seed, self.time_limit = 0, time_limit(env)
        self.spec = EnvSpec(env.observation_space, env.action_space, num_envs)
        if isinstance(env, TorchEnv) and (count := len(env.agents)):
            team = Team(env.agents, (env.observation_space,) * count, (env.action_space,) * count)
            self.spec = EnvSpec.of_team(team, num_envs, env.state_space)
        self._device, self._action_layout = device, self.spec.action_layout  # Not first made inside a trace.
        dtypes = self.spec.observation_dtypes | self.spec.state_dtypes
        self._dtypes = {name: getattr(torch, kind.name) for name, kind in dtypes.items()}
        self._no = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._steps = 0

    def _start(self, seed: int, first_seed: int | None = None) -> None:
        """With the env's own streams in place."""
        if self._first_seed is None:
            self._first_seed = seed if first_seed is None else first_seed
            if self._again is not None:
                if isinstance(self._env, TorchSimulator):
                    self._env.close()
                self._streams.seed(self._first_seed, building=True)
                self._env = self._again()
        self._seed = seed
        self._streams.seed(seed)

    def _common_state(self) -> dict[str, Any]:
        seeds = {"seed": self._seed, "first_seed": self._first_seed}
        return seeds | {"steps": self._steps, "streams": self._streams.state_dict()}

    def show_infos(self, shapes: InfoShapes) -> None:
        raise ConfigError(
            f"info[{next(iter(shapes))!r}] is asked for, and the batched envs of vec=gpu have no infos. "
            "Use vec=sync or vec=subproc."
        )

    def _tensors(
        self, observations: Any, rewards: Tensor, terminated: Tensor, truncated: Tensor, first: Tensor
    ) -> Tensors:
        step = {"rewards": rewards.float(), "terminated": terminated, "truncated": truncated, "first": first}
        for (name, dtype), part in zip(
            self._dtypes.items(), self.spec.layout.split(observations), strict=True
        ):
            step[name] = part.to(dtype)
        return {name: field.unsqueeze(1) for name, field in step.items()}

    def outcomes_so_far(self, chosen: Any) -> dict[int, Outcome]:
        return {}

    def _actions(self, env_actions: Tensor) -> Any:
        actions, layout = env_actions if self.spec.team else env_actions[:, 0], self._action_layout
        if not layout.nested:
            return actions
        parts = zip(layout.leaves, layout.unflattened(actions), strict=True)
        return layout.join([part.to(getattr(torch, str(leaf.space.dtype))) for leaf, part in parts])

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
        rows = {
            name: field for name, field in rows.items() if name.partition(".")[0] not in ("actions", "carry")
        }
        self._checked({name: field[-1] for name, field in rows.items()})
        if not sum(field.sum() for field in rows.values() if field.is_floating_point()).isfinite():  # type: ignore[union-attr]
            refuse_non_finite(rows, self._steps + 1 - len(rows["first"]))


class AutoresetEnvs(_DeviceEnvs):
    """A `TorchEnv` with Gymnasium's next-step autoreset, done by masks.

    With `stagger`, each first episode is cut short by a random amount. Otherwise all sub-envs
    would share one clock, and a short rollout would see only one phase of an episode.
    """

    def __init__(
        self,
        rules: TorchEnv,
        num_envs: int,
        device: torch.device,
        stagger: bool,
        again: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(rules, num_envs, device, again)
        self._stagger = stagger
        self.spec = dataclasses.replace(self.spec, staggered=stagger and bool(rules.max_episode_steps))
        self._attributes: Attributes | None = None
        self._called = False
        self._scan: Scan | None = None
        self._ahead: list[Tensor] = []  # Uniforms for the next steps, the last first.
        self._accelerated: Callable[..., Any] = self._advance
        self._generator, self._host_generator = torch.Generator(device), np.random.default_rng(0)

    @property
    def _rules(self) -> TorchEnv:
        return self._env

    def _uniforms(self, *counts: int) -> Tensor:
        """[..., count, env], so that each of an env's draws is one dense column once transposed."""
        shape = (*counts, self.spec.num_envs)
        if self._device.type == "cpu":  # Torch's generator would take a third of a step.
            return torch.from_numpy(self._host_generator.random(shape, np.float32))
        return torch.rand(shape, generator=self._generator, device=self._device)

    def reset(self, seeds: list[int]) -> Tensors:
        with self._streams:
            self._start(seeds[0])
            self._watch_attributes()
            return self._reset(seeds)

    def _watch_attributes(self) -> None:
        if self._attributes is None:
            self._attributes = Attributes(self._env)

    def _reset(self, seeds: list[int]) -> Tensors:
        self._generator.manual_seed(seeds[0])
        self._host_generator = np.random.default_rng(seeds[0])
        self._state = _copied(self._rules.start(self._uniforms(self._rules.num_uniforms).T))
        spread = (self._rules.max_episode_steps or 0) * self._stagger
        self._clocks, self._finished = (self._uniforms(1)[0] * spread).int(), self._no
        rewards = self._no.unsqueeze(1).expand(-1, self.spec.num_agents) if self.spec.team else self._no
        return _copied(self._checked(self._observed(self._state, rewards, self._no, self._no, ~self._no)))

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
        uniforms = self._ahead.pop() if self._ahead else self._uniforms(self._rules.num_uniforms)
        with self._streams:
            self._state, self._clocks, self._finished, step = self._accelerated(
                self._state, self._clocks, self._finished, env_actions, uniforms
            )
        return step

    def unroll(self, act: Callable[..., Any], step: Tensors, carry: Tensors, noises: Tensor) -> Any:
        """A whole rollout in one call: the last step and carry, then the earlier ones and the actions.

        None if it cannot be traced. The caller then takes those steps one by one.
        """
        uniforms = self._uniforms(len(noises), self._rules.num_uniforms)
        held = self._state, self._clocks, self._finished, step, carry
        if not (scanned := self._scan and self._scan(held, [noises, uniforms], act)):
            self._ahead = list(reversed(uniforms.unbind()))
            return None
        (self._state, self._clocks, self._finished, step, carry), stacks = scanned
        self._steps += len(noises)
        return step, carry, stacks

    def _scan_step(
        self, held: tuple[Any, ...], draws: list[Tensor], act: Callable[..., Any]
    ) -> tuple[Any, Any]:
        state, clocks, finished, step, carry = held
        actions, env_actions, next_carry = act(step, carry, draws[0])
        return (*self._advance(state, clocks, finished, env_actions, draws[1]), next_carry), (
            step,
            carry,
            actions,
        )

    def _advance(
        self, state: Tensors, clocks: Tensor, finished: Tensor, actions: Tensor, uniforms: Tensor
    ) -> tuple[Tensors, Tensor, Tensor, Tensors]:
        # A sub-env either starts or advances, so the two can share the draws.
        fresh, actions = self._rules.start(uniforms.T), self._actions(actions.clone())  # It may write there.
        moved, rewards, terminated = self._rules.advance(state, actions, uniforms.T)
        state = {
            name: torch.where(finished.view(-1, *[1] * (field.ndim - 1)), field, moved[name])
            for name, field in fresh.items()
        }
        clocks = (clocks + 1).masked_fill(finished, 0)
        terminated = terminated.bool() & ~finished
        truncated = clocks >= (self._rules.max_episode_steps or 2**31 - 1)
        rewards = rewards.masked_fill(finished.unsqueeze(1) if self.spec.team else finished, 0)
        step = self._observed(state, rewards, terminated, truncated, finished)
        step |= _copied({name: step[name] for name in self._dtypes})
        return state, clocks, terminated | truncated, step

    def accelerate(self, wrap: Accelerate) -> None:
        self._accelerated = wrap(self._advance)
        self._scan = as_scan(
            wrap, self._scan_step, may_draw=False
        )  # The env and the policy have different streams.

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        function = find_method(self._env, method)
        self._called = True
        self._watch_attributes()
        with self._streams:
            return [function(*args, **kwargs)]

    def state_dict(self) -> dict[str, Any]:
        with self._streams:
            state = self._common_state()
        if self._attributes is not None:
            now = scan(self._env)
            changed = self._attributes.changed(scan(self._env, saving=True))
            state |= {"attributes": changed, "digests": now.digests(), "called": self._called}
        return state | {
            "state": self._state,
            "clocks": self._clocks,
            "finished": self._finished,
            "generator": self._generator.get_state(),
            "host_generator": self._host_generator.bit_generator.state,
        }

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        with self._streams:
            self._start(state.get("seed", seeds[0]), state.get("first_seed"))
            self._streams.load_state_dict(state.get("streams", {}))
        self._steps = state["steps"]
        self._state = {name: field.to(self._device) for name, field in state["state"].items()}
        self._clocks, self._finished = state["clocks"].to(self._device), state["finished"].to(self._device)
        restore_generator(self._generator, state["generator"])
        self._host_generator.bit_generator.state = state["host_generator"]
        self._called = state.get("called", False)
        self._watch_attributes()
        if self._attributes is None or "attributes" not in state:
            unsaved = self._again is not None and "first_seed" not in state
            return [not_restored("the checkpoint lacks what the env's constructor drew")] if unsaved else []
        self._attributes.load(dict(state["attributes"]))
        now = scan(self._env)  # What cannot be read is constant by contract, unless a call changed it.
        lost = differences(state["digests"], now.digests()) + (now.opaque if self._called else [])
        return (
            [not_restored(f"{listed(lost)}. Keep what changes in the state, or in plain data")]
            if lost
            else []
        )

    def close(self) -> None:
        pass


class SimulatorEnvs(_DeviceEnvs):
    """A `TorchSimulator`. It shows no last observation, so the step into a time-out is masked."""

    def __init__(
        self,
        simulator: TorchSimulator,
        num_envs: int,
        device: torch.device,
        again: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(simulator, num_envs, device, again)
        self._touched = Touched()
        fix = "Report that end as terminated, or write the env as a TorchEnv."
        self._masked = MaskedRewards(type(simulator).__name__, fix)
        self._spare_seeds: list[int] | None = None

    def reset(self, seeds: list[int]) -> Tensors:
        self._spare_seeds = None
        with self._streams:
            self._start(seeds[0])
            no, observations = self._no, self._env.reset(seeds[0])
        return _copied(self._checked(self._tensors(observations, no, no, no, ~no)))

    def step(self, env_actions: Tensor) -> Tensors:
        self._steps += 1
        if self._spare_seeds is not None:
            return self.reset(self._spare_seeds)
        actions = self._actions(env_actions.clone())  # It may keep them, or write into them.
        with self._streams:
            observations, rewards, terminated, truncated = self._env.step(actions)
        terminated, truncated = terminated.bool(), truncated.bool()
        return _copied(self._tensors(observations, rewards, terminated, truncated, terminated | truncated))

    def check(self, rows: Tensors) -> None:
        super().check(rows)
        self._masked.check(rows)

    def accelerate(self, wrap: Accelerate) -> None:
        """The simulator's speed is its own affair."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        function = find_method(self._env, method)
        with self._streams, self._touched.watching(self._env):
            return [function(*args, **kwargs)]

    def state_dict(self) -> dict[str, Any]:
        saves = hasattr(self._env, "state_dict") and self._spare_seeds is None
        with self._streams:
            own = {"state": self._env.state_dict() if saves else None}
            return own | self._common_state() | {"touched": self._touched.state_dict(self._env)}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        self._steps = state["steps"]
        with self._streams:
            self._start(state.get("seed", seeds[0]), state.get("first_seed"))
            if state["state"] is None:
                self._spare_seeds = seeds
                return [not_restored(f"{type(self._env).__name__} saved no state. {FIX}")]
            self._env.reset(seeds[0])
            self._env.load_state_dict(state["state"])
            if "streams" not in state and (self._again or self._streams.state_dict()):
                return [not_restored("the checkpoint lacks the global random streams, which they use")]
            self._streams.load_state_dict(state.get("streams", {}))
        return self._touched.restore(self._env, state.get("touched", {}))

    def close(self) -> None:
        with self._streams:
            self._env.close()


class EnvsOnHost:
    """Batched envs for the evaluator, which acts on the CPU. A simulator may need its device."""

    def __init__(self, env: Callable[..., Any], device: torch.device, num_envs: int) -> None:
        self._envs, self._device = make_device_envs(env, device, num_envs), device
        self.spec, self.time_limit, self.close = self._envs.spec, self._envs.time_limit, self._envs.close
        self.outcomes, self.outcome_keys = self._envs.outcomes, self._envs.outcome_keys
        self.outcomes_so_far = self._envs.outcomes_so_far

    def reset(self, seeds: list[int]) -> Tensors:
        return {name: field.cpu() for name, field in self._envs.reset(seeds).items()}

    def step(self, env_actions: Tensor) -> Tensors:
        return {name: field.cpu() for name, field in self._envs.step(env_actions.to(self._device)).items()}


def _copied(step: Tensors) -> Tensors:
    """An env may write each step into the same tensors."""
    return {name: field.clone() for name, field in step.items()}
