"""What collectors and evaluators ask of their envs. The `vec` config group builds one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from rl.core.agent import Accelerate
from rl.core.errors import ConfigError
from rl.core.outcomes import Outcome
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec

INFO = "info."  # Starts the name of each field that comes from the envs' infos.
InfoKeys = Sequence[str | tuple[str, Sequence[int]]]  # A scalar's key, or a key and its value's shape.
InfoShapes = dict[str, tuple[int, ...]]


def info_shapes(keys: InfoKeys) -> InfoShapes:
    shapes: InfoShapes = {}
    for entry in [keys] if isinstance(keys, str) else keys:
        match (entry, ()) if isinstance(entry, str) else entry:
            case str(key), [*sizes] if all(type(size) is int and size > 0 for size in sizes):
                if shapes.setdefault(key, tuple(sizes)) != tuple(sizes):
                    raise ConfigError(f"info[{key!r}] is asked for with two shapes.")
            case _:
                raise ConfigError(f"An info key must be text or a (key, shape) pair, not {entry!r}.")
    return shapes


class Reports(NamedTuple):
    """What a batched env's steps gave besides their rows. The tensors are still on the device."""

    outcomes: Tensors  # By metric, [time, env, agent]: the value if the episode ends at that step, or NaN.
    names: Sequence[str] = ()  # Of the logged `values`. A name recurs for each step that logged it.
    values: Tensor | None = None
    numbers: Sequence[tuple[str, float]] = ()  # What was logged as Python's numbers.


class PlayableEnvs(Protocol):
    """What evaluation needs."""

    spec: EnvSpec
    outcomes: dict[int, Outcome]  # For each sub-env whose episode the last step ended.
    outcome_keys: Sequence[str]  # The info keys that the outcomes report, besides success.
    time_limit: int | None  # In steps, if the envs state one.

    def outcomes_so_far(self, chosen: np.ndarray) -> dict[int, Outcome]:
        """The outcomes that the chosen sub-envs would have if the last step had ended their episodes."""

    @property
    def close(self) -> Callable[[], None]: ...

    def reset(self, seeds: list[int]) -> Tensors:
        """Returns a step, as `rl.core.rows` describes it. Later calls never change its tensors."""

    def step(self, env_actions: Tensor) -> Tensors: ...


class TensorEnvs(PlayableEnvs, Protocol):
    """What training needs."""

    @property
    def restarts(self) -> int: ...

    def check(self, rows: Tensors) -> None:
        """Makes the checks that would cost too much at every step, on a round's rows."""

    def accelerate(self, wrap: Accelerate) -> None: ...

    def show_infos(self, shapes: InfoShapes) -> None:
        """From now on, steps have a float32 field for each of these keys, NaN where an env gave none."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Each sub-env's result of calling its method. A batched env is one object, with one result."""

    def start_anew(self, seeds: list[int]) -> None:
        """At the next step, each sub-env gives up its episode and starts a new one from its seed."""

    def state_dict(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        """Returns the reasons why the restore was not exact, if any.

        A sub-env that cannot continue starts a new episode from its seed at the next step.
        """
