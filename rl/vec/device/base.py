"""What both kinds of batched env share: the spec, the random streams, and the checks of their steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl.core.envs import InfoShapes
from rl.core.errors import ConfigError
from rl.core.outcomes import Outcome
from rl.core.rows import Tensors, refuse_non_finite
from rl.core.spec import ROLES, EnvSpec
from rl.core.team import Team
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.envs.wrapper_stack import time_limit
from rl.state.env_streams import Streams


class DeviceEnvs:
    """The base of both kinds. `rebuild`, if given, builds the env again once its seed is known."""

    restarts = 0
    outcomes: dict[int, Outcome] = {}  # noqa: RUF012  Batched envs have no infos.
    outcome_keys: Sequence[str] = ()

    def __init__(
        self,
        env: TorchEnv | TorchSimulator,
        num_envs: int,
        device: torch.device,
        rebuild: Callable[[], Any] | None,
    ) -> None:
        self._env: Any = env
        self._rebuild, self._streams = rebuild, Streams()
        self._first_seed: int | None = None
        self._seed, self.time_limit = 0, time_limit(env)
        self.spec = EnvSpec(env.observation_space, env.action_space, num_envs)
        if isinstance(env, TorchEnv) and (count := len(env.agents)):
            team = Team(env.agents, (env.observation_space,) * count, (env.action_space,) * count)
            self.spec = EnvSpec.of_team(team, num_envs, env.state_space)
        self.spec = self.spec.with_roles(*(_role(env, name) for name in ROLES))
        # The cached layout is read here, because its first read must not happen inside a trace.
        self._device, self._action_layout = device, self.spec.action_layout
        dtypes = self.spec.observation_dtypes | self.spec.state_dtypes
        self._dtypes = {name: getattr(torch, kind.name) for name, kind in dtypes.items()}
        self._no = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._steps = 0

    def _start(self, seed: int, first_seed: int | None = None) -> None:
        """Seeds the env's global random streams. Call this inside `with self._streams`."""
        if self._first_seed is None:
            self._first_seed = seed if first_seed is None else first_seed
            if self._rebuild is not None:
                if isinstance(self._env, TorchSimulator):
                    self._env.close()
                self._streams.seed(self._first_seed, building=True)
                self._env = self._rebuild()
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
        """Refuses a field of the wrong shape, which broadcasting would otherwise hide."""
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


def _role(env: TorchEnv | TorchSimulator, name: str) -> Sequence[str] | None:
    keys, space = getattr(env, name), env.observation_space
    entries = list(space.keys()) if isinstance(space, spaces.Dict) else []
    if keys is None or (keys and not isinstance(keys, str) and all(key in entries for key in keys)):
        return keys  # type: ignore[no-any-return]
    raise ConfigError(
        f"{type(env).__name__}.{name} must list entries of its Dict observation, which has "
        f"{', '.join(entries) or 'none'}. It is {keys!r}."
    )


def cloned(step: Tensors) -> Tensors:
    """Copies the fields, because an env may write each step into the same tensors."""
    return {name: field.clone() for name, field in step.items()}
