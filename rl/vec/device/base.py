"""What both kinds of batched env share: the spec, the random streams, and the checks of their steps."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl.core.envs import InfoShapes, Reports
from rl.core.errors import ConfigError
from rl.core.layout import MisfitError
from rl.core.outcomes import Outcome, checked_keys, last_keys, sum_names, summed_keys
from rl.core.rows import Tensors, refuse_non_finite, without_finals, without_infos
from rl.core.spec import ROLES, EnvSpec
from rl.core.team import Team
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.envs.wrapper_stack import time_limit
from rl.state.env_streams import Streams
from rl.vec.device.infos import InfoReader, Reporter


class DeviceEnvs:
    """The base of both kinds. `built_with` is the seed of what the env's constructor drew, if it drew."""

    restarts = 0
    outcomes: dict[int, Outcome] = {}  # noqa: RUF012  They stay on the device, in the `reports`.
    outcome_keys: Sequence[str] = ()

    def __init__(
        self, env: TorchEnv | TorchSimulator, num_envs: int, device: torch.device, built_with: int | None
    ) -> None:
        self._env: Any = env
        self._name, self._built_with, self._streams = type(env).__name__, built_with, Streams()
        self._first_seed: int | None = None
        self._seed, self.time_limit = 0, time_limit(env)
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), spaces.Space):
                raise ConfigError(f"{self._name} needs an {name}: the Gymnasium space of one sub-env.")
        self.spec = EnvSpec(env.observation_space, env.action_space, num_envs)
        if isinstance(env, TorchEnv) and (count := len(env.agents)):
            team = Team(env.agents, (env.observation_space,) * count, (env.action_space,) * count)
            self.spec = EnvSpec.of_team(team, num_envs, env.state_space)
        self.spec = self.spec.with_roles(*(_role(env, name) for name in ROLES))
        self.spec = dataclasses.replace(self.spec, log_info=checked_keys(list(env.log_info)))
        self._device = device
        dtypes = self.spec.observation_dtypes | self.spec.state_dtypes
        self._dtypes = {name: getattr(torch, kind.name) for name, kind in dtypes.items()}
        self._no = torch.zeros(num_envs, dtype=torch.bool, device=device)
        leaves = self.spec.observation_fields.items()
        self._shapes = {name: (num_envs, *(leaf.space.shape or ())) for name, leaf in leaves}
        self._infos, self._reporter = InfoReader(self._name, self.spec, device), Reporter(self._name)
        self._info_shapes: InfoShapes = {}
        self._steps = 0
        self._checked_shapes: dict[str, torch.Size] = {}  # Of the last round's rows.
        self._start_outcomes()

    def _start_outcomes(self, saved: Tensors | None = None) -> None:
        """Reads `outcome_keys`. The running episodes report no sum that the `saved` ones lack."""
        self._last_keys = (*self.spec.log_info, *last_keys(self.outcome_keys))
        self._summed_keys = summed_keys(self.outcome_keys)
        shape = self.spec.num_envs, self.spec.num_agents
        fresh = torch.full(
            shape, 0.0 if saved is None else torch.nan, dtype=torch.float64, device=self._device
        )
        names = (name for key in self._summed_keys for name in sum_names(key))
        self._sums = {name: (saved or {}).get(name, fresh).to(self._device, copy=True) for name in names}

    def _start(self, seed: int, first_seed: int | None = None) -> None:
        """Seeds the env's global random streams. Call this inside `with self._streams`."""
        if self._first_seed is None:
            self._first_seed = seed if first_seed is None else first_seed
        self._seed = seed
        self._streams.seed(seed)

    def _common_state(self) -> dict[str, Any]:
        seeds = {"seed": self._seed, "first_seed": self._first_seed}
        return seeds | {"steps": self._steps, "streams": self._streams.state_dict(), "sums": self._sums}

    def show_infos(self, shapes: InfoShapes) -> None:
        self._info_shapes = shapes

    def _outcomes(self, infos: Mapping[str, Any], sums: Tensors, first: Tensor) -> tuple[Tensors, Tensors]:
        """A step's outcomes, and the sums after it. They start again where `first` is set."""
        outcomes = self._infos.outcomes(infos, self._last_keys) if infos else {}
        sums = self._infos.summed(sums, infos, self._summed_keys)
        return outcomes | sums, {name: total.masked_fill(first, 0) for name, total in sums.items()}

    def _blanked(self, fields: Tensors, first: Tensor) -> Tensors:
        """The fields, [env, agent, ...], with NaN where an episode starts."""
        return {
            name: field.masked_fill(first.view(*first.shape, *[1] * (field.ndim - 2)), torch.nan)
            for name, field in fields.items()
        }

    def reports(self) -> Reports:
        """What the steps since the last call have reported."""
        return self._reporter.take()

    def _tensors(
        self, observations: Any, rewards: Tensor, terminated: Tensor, truncated: Tensor, first: Tensor
    ) -> Tensors:
        step = {"rewards": rewards.float(), "terminated": terminated, "truncated": truncated, "first": first}
        for (name, dtype), part in zip(self._dtypes.items(), self._parts(observations), strict=True):
            step[name] = part.to(dtype)
        return {name: field.unsqueeze(1) for name, field in step.items()}

    def _parts(self, observations: Any) -> list[Tensor]:
        """A tensor for each of the observation's fields."""
        try:
            parts = self.spec.layout.split(observations)
        except MisfitError as misfit:
            raise ConfigError(f"{self._name}'s observation{misfit}. Nest it like its space.") from None
        self._refuse_non_tensors(self._shapes, parts)
        return parts

    def _refuse_non_tensors(self, names: Iterable[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            if not isinstance(value, Tensor):
                kind = type(value).__name__
                raise ConfigError(f"{self._name}'s {name} must be a tensor of [env, ...], not a {kind}.")

    def outcomes_so_far(self, chosen: Any) -> dict[int, Outcome]:
        return {}

    def _actions(self, env_actions: Tensor) -> Any:
        actions, layout = env_actions if self.spec.team else env_actions[:, 0], self.spec.action_layout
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
                is_batch = leaf is not None and found == leaf.space.shape
                raise ConfigError(
                    f"The batched env's {name} must have shape {wanted}, not {tuple(found)}."
                    + " The spaces must be one sub-env's, and the tensors the whole batch's." * is_batch
                )
        return step

    def check(self, rows: Tensors) -> None:
        rows = {
            n: f for n, f in without_infos(rows).items() if n.partition(".")[0] not in ("actions", "carry")
        }
        if (shapes := {name: field.shape for name, field in rows.items()}) != self._checked_shapes:
            self._checked({name: field[-1] for name, field in without_finals(rows).items()})
            self._checked_shapes = shapes
        if not math.isfinite(sum(field.sum() for field in rows.values() if field.is_floating_point())):
            refuse_non_finite(rows, self._steps + 1 - len(rows["first"]))


def _role(env: TorchEnv | TorchSimulator, name: str) -> Sequence[str] | None:
    keys, space = getattr(env, name), env.observation_space
    entries = list(space.keys()) if isinstance(space, spaces.Dict) else []
    if keys is None or (keys and not isinstance(keys, str) and all(key in entries for key in keys)):
        return keys
    raise ConfigError(
        f"{type(env).__name__}.{name} must list entries of its Dict observation, which has "
        f"{', '.join(entries) or 'none'}. It is {keys!r}."
    )


def cloned(step: Tensors) -> Tensors:
    """Copies the fields, because an env may write each step into the same tensors."""
    return {name: field.clone() for name, field in step.items()}
