"""Steps a `TorchSimulator`, which keeps its state and restarts its episodes itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl.core.agent import Accelerate
from rl.core.rows import Tensors
from rl.envs.batched import TorchSimulator
from rl.vec.device.base import DeviceEnvs, cloned
from rl.vec.snapshots.calls import FIX, Touched, find_method, not_restored
from rl.vec.tensors.checks import MaskedRewards


class SimulatorEnvs(DeviceEnvs):
    """A `TorchSimulator` shows no episode's last observation, so the step into a time-out is masked."""

    def __init__(
        self,
        simulator: TorchSimulator,
        num_envs: int,
        device: torch.device,
        rebuild: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(simulator, num_envs, device, rebuild)
        self._touched = Touched()
        fix = "Report that end as terminated, or write the env as a TorchEnv."
        self._masked = MaskedRewards(type(simulator).__name__, fix)
        self._pending_reset: list[int] | None = None  # Its seeds, after a restore that had no state.

    def reset(self, seeds: list[int]) -> Tensors:
        self._pending_reset = None
        with self._streams:
            self._start(seeds[0])
            no, observations = self._no, self._env.reset(seeds[0])
        return cloned(self._checked(self._tensors(observations, no, no, no, ~no)))

    def step(self, env_actions: Tensor) -> Tensors:
        self._steps += 1
        if self._pending_reset is not None:
            return self.reset(self._pending_reset)
        actions = self._actions(env_actions.clone())  # The simulator may keep or edit its actions.
        with self._streams:
            observations, rewards, terminated, truncated = self._env.step(actions)
        terminated, truncated = terminated.bool(), truncated.bool()
        return cloned(self._tensors(observations, rewards, terminated, truncated, terminated | truncated))

    def check(self, rows: Tensors) -> None:
        super().check(rows)
        self._masked.check(rows)

    def accelerate(self, wrap: Accelerate) -> None:
        """A simulator's step is not compiled."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        function = find_method(self._env, method)
        with self._streams, self._touched.watching(self._env):
            return [function(*args, **kwargs)]

    def state_dict(self) -> dict[str, Any]:
        saves = hasattr(self._env, "state_dict") and self._pending_reset is None
        with self._streams:
            saved = {"state": self._env.state_dict() if saves else None}
            return saved | self._common_state() | {"touched": self._touched.state_dict(self._env)}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        self._steps = state["steps"]
        with self._streams:
            self._start(state["seed"], state["first_seed"])
            if state["state"] is None:
                self._pending_reset = seeds
                return [not_restored(f"{type(self._env).__name__} saved no state. {FIX}")]
            self._env.reset(seeds[0])
            self._env.load_state_dict(state["state"])
            if state["first_seed"] is None and (self._rebuild or self._streams.state_dict()):
                return [not_restored("the checkpoint lacks the global random streams, which they use")]
            self._streams.load_state_dict(state["streams"])
        return self._touched.restore(self._env, state["touched"])

    def close(self) -> None:
        with self._streams:
            self._env.close()
