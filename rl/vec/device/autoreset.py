"""Steps a `TorchEnv`. Episodes restart by masks, so no step waits for the device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.compile.accelerator import Scan, as_scan
from rl.core.agent import Accelerate
from rl.core.errors import ConfigError
from rl.core.rows import Tensors
from rl.envs.batched import TorchEnv
from rl.state.random_streams import restore_generator
from rl.state.shared_variables import differences
from rl.vec.device.base import DeviceEnvs, cloned
from rl.vec.snapshots.attributes import Attributes, scan
from rl.vec.snapshots.calls import find_method, listed, not_restored


class AutoresetEnvs(DeviceEnvs):
    """A `TorchEnv` with Gymnasium's next-step autoreset, done by masks.

    With `stagger`, each first episode is cut short by a random amount. Otherwise all sub-envs would reach
    their time limits together, and a short rollout would see only one phase of an episode.
    """

    def __init__(
        self,
        rules: TorchEnv,
        num_envs: int,
        device: torch.device,
        stagger: bool,
        built_with: int | None = None,
    ) -> None:
        super().__init__(rules, num_envs, device, built_with)
        self._stagger = stagger
        self.spec = dataclasses.replace(self.spec, staggered=stagger and bool(rules.max_episode_steps))
        self._attributes: Attributes | None = None
        self._called = False
        self._pending_reset: list[int] | None = None  # Its seeds.
        self._scan: Scan | None = None
        self._ahead: list[Tensor] = []  # Uniforms already drawn for the next steps, in reverse order.
        self._accelerated: Callable[..., Any] = self._advance
        self._generator, self._host_generator = torch.Generator(device), np.random.default_rng(0)

    @property
    def _rules(self) -> TorchEnv:
        return self._env

    def _uniforms(self, *counts: int) -> Tensor:
        """Draws [*counts, env]. The env axis is last, so that each column of the transpose is contiguous."""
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
        self._start_outcomes()
        self._generator.manual_seed(seeds[0])
        self._host_generator = np.random.default_rng(seeds[0])
        self._state = cloned(self._rules.start(self._uniforms(self._rules.num_uniforms).T))
        spread = (self._rules.max_episode_steps or 0) * self._stagger
        self._clocks, self._finished = (self._uniforms(1)[0] * spread).int(), self._no
        rewards = self._no.unsqueeze(1).expand(-1, self.spec.num_agents) if self.spec.team else self._no
        step = cloned(self._checked(self._observed(self._state, rewards, self._no, self._no, ~self._no)))
        return step | self._infos.fields({}, self._info_shapes)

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
        parts = *self._parts(observations), *(part.unsqueeze(1) for part in states)
        step |= {
            name: part.to(dtype) for (name, dtype), part in zip(self._dtypes.items(), parts, strict=True)
        }
        return step | {"rewards": rewards.float()}

    def step(self, env_actions: Tensor) -> Tensors:
        self._steps += 1
        if (seeds := self._pending_reset) is not None:
            self._pending_reset = None
            self._reporter.add_step({})
            return self.reset(seeds)
        uniforms = self._ahead.pop() if self._ahead else self._uniforms(self._rules.num_uniforms)
        with self._streams:
            self._state, self._clocks, self._finished, self._sums, step, outcomes = self._accelerated(
                self._state, self._clocks, self._finished, self._sums, env_actions, uniforms
            )
        self._reporter.add_step(outcomes)
        return step

    def unroll(self, act: Callable[..., Any], step: Tensors, carry: Tensors, noises: Tensor) -> Any:
        """Runs a whole rollout in one call. Returns the last step and carry, and the stacked earlier ones.

        The stacks also hold the actions and the outcomes. Returns None if the rollout cannot be traced, and
        the caller then takes the steps one by one.
        """
        if self._pending_reset is not None:
            return None
        uniforms = self._uniforms(len(noises), self._rules.num_uniforms)
        held = self._state, self._clocks, self._finished, self._sums, step, carry
        if not (scanned := self._scan and self._scan(held, [noises, uniforms], act)):
            self._ahead = list(reversed(uniforms.unbind()))
            return None
        (self._state, self._clocks, self._finished, self._sums, step, carry), stacks = scanned
        self._steps += len(noises)
        return step, carry, stacks

    def _scan_step(
        self, held: tuple[Any, ...], draws: list[Tensor], act: Callable[..., Any]
    ) -> tuple[Any, Any]:
        """One step of `unroll`: act, then advance. `draws` are the policy's noise and the env's uniforms."""
        state, clocks, finished, sums, step, carry = held
        actions, env_actions, next_carry = act(step, carry, draws[0])
        *advanced, outcomes = self._advance(state, clocks, finished, sums, env_actions, draws[1])
        return (*advanced, next_carry), (step, carry, actions, outcomes)

    def _advance(
        self,
        state: Tensors,
        clocks: Tensor,
        finished: Tensor,
        sums: Tensors,
        actions: Tensor,
        uniforms: Tensor,
    ) -> tuple[Tensors, Tensor, Tensor, Tensors, Tensors, Tensors]:
        # A sub-env either starts or advances, so `start` and `advance` can share the draws.
        # The actions are cloned, because the env may write into them.
        fresh, actions = self._rules.start(uniforms.T), self._actions(actions.clone())
        moved, rewards, terminated, *more = self._rules.advance(state, actions, uniforms.T)
        if self._info_shapes and not more:
            raise ConfigError(
                f"The agent reads info[{next(iter(self._info_shapes))!r}], and {self._name}.advance gives no "
                "infos. Return a dict of them as its fourth value."
            )
        infos = more[0] if more else {}
        if not isinstance(infos, dict) or "log" in infos or "final_obs" in infos:
            raise ConfigError(
                f"The fourth value of {self._name}.advance must be a dict of infos, each [env, ...]. Only a "
                "TorchSimulator gives 'log' and 'final_obs'."
            )
        state = {
            name: torch.where(finished.view(-1, *[1] * (field.ndim - 1)), field, moved[name])
            for name, field in fresh.items()
        }
        clocks = (clocks + 1).masked_fill(finished, 0)
        terminated = terminated.bool() & ~finished
        truncated = clocks >= (self._rules.max_episode_steps or 2**31 - 1)
        rewards = rewards.masked_fill(finished.unsqueeze(1) if self.spec.team else finished, 0)
        step = self._observed(state, rewards, terminated, truncated, finished)
        step |= cloned({name: step[name] for name in self._dtypes})
        step |= self._blanked(self._infos.fields(infos, self._info_shapes), step["first"])
        outcomes, sums = self._outcomes(infos, sums, step["first"])
        return state, clocks, terminated | truncated, sums, step, self._blanked(outcomes, step["first"])

    def accelerate(self, wrap: Accelerate) -> None:
        self._accelerated = wrap(self._advance)
        # The env and the policy have different random streams, so the scan must not draw.
        self._scan = as_scan(wrap, self._scan_step, may_draw=False)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        function = find_method(self._env, method)
        self._called = True
        self._watch_attributes()
        with self._streams:
            return [function(*args, **kwargs)]

    def start_anew(self, seeds: list[int]) -> None:
        self._pending_reset = seeds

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
            self._start(state["seed"], state["first_seed"])
            self._streams.load_state_dict(state["streams"])
        self._steps = state["steps"]
        self._start_outcomes(state["sums"])
        self._state = {name: field.to(self._device) for name, field in state["state"].items()}
        self._clocks, self._finished = state["clocks"].to(self._device), state["finished"].to(self._device)
        restore_generator(self._generator, state["generator"])
        self._host_generator.bit_generator.state = state["host_generator"]
        self._called = state["called"]
        self._watch_attributes()
        if self._attributes is None or "attributes" not in state:
            unsaved = self._built_with is not None and state["first_seed"] is None
            return [not_restored("the checkpoint lacks what the env's constructor drew")] if unsaved else []
        self._attributes.load(dict(state["attributes"]))
        # An unreadable attribute counts as constant, unless a `call` may have changed it.
        now = scan(self._env)
        lost = differences(state["digests"], now.digests()) + (now.opaque if self._called else [])
        fix = "Keep what changes in the state, or in plain data"
        return [not_restored(f"{listed(lost)}. {fix}")] if lost else []

    def close(self) -> None:
        pass
