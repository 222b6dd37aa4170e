"""What collectors and evaluators ask of their envs. The `vec` config group builds one."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from rl.core.agent import Accelerate
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec


class PlayableEnvs(Protocol):
    spec: EnvSpec

    @property
    def close(self) -> Callable[[], None]: ...

    def reset(self, seeds: list[int]) -> Tensors:
        """A step, as `rl.core.rows` describes it. Later calls never change it."""

    def step(self, env_actions: Tensor) -> Tensors: ...


class TensorEnvs(PlayableEnvs, Protocol):
    @property
    def restarts(self) -> int: ...

    def check(self, rows: Tensors) -> None:
        """Called on each round's rows, for the checks that are too dear at every step."""

    def accelerate(self, wrap: Accelerate) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any], seeds: list[int]) -> bool:
        """Whether all went on exactly. One that cannot starts anew from its seed at the next step."""
