"""A trained policy, for one env or for a batch of envs."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl.core.agent import Policy
from rl.core.layout import Layout, Leaf, MisfitError
from rl.core.roles import picked, with_only
from rl.core.rows import Tensors
from rl.core.spaces import MASK
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.nets.actions import ActionMask
from rl.nets.preprocessor import Preprocessor
from rl.state.probes import Probe


def acting_spec(policy: Policy, spec: EnvSpec) -> EnvSpec:
    """The spec with only the entries that the policy reads: its preprocessors', and an action mask."""
    each = [module.entries for module in policy.modules() if isinstance(module, Preprocessor)]
    if not each or None in each:
        return with_only(spec, None)
    keys = [key for entries in each for key in entries or ()]
    is_masked = bool(spec.team) or any(isinstance(module, ActionMask) for module in policy.modules())
    return with_only(spec, list(dict.fromkeys(keys + [MASK] * is_masked)))


def weights_sha256(policy: Policy) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(policy.state_dict().items()):
        if isinstance(value, torch.Tensor):
            digest.update(name.encode() + value.cpu().numpy().tobytes())
    return digest.hexdigest()


class SavedPolicy:
    """Maps one raw observation to one deterministic action, and `batch` maps many. Normalisers are frozen.

    For a team it maps a dict with the observations of the agents that act to a dict of their actions.
    Its `spec` and `observation_space` have only the actor's entries. A call ignores any others.
    """

    def __init__(
        self,
        module: Policy,
        spec: EnvSpec,
        env_steps: int,
        wrappers: Sequence[str] = (),
        probe: Probe | None = None,
    ) -> None:
        self.module = module.requires_grad_(False).eval()
        spec = acting_spec(module, spec)
        self.spec, self.probe = spec, probe
        self.observation_space: Any = spec.observation_space
        self.action_space: Any = spec.action_space
        if team := spec.team:
            self.observation_space = spaces.Dict(list(zip(team.agents, team.observation_spaces, strict=True)))
            self.action_space = spaces.Dict(list(zip(team.agents, team.action_spaces, strict=True)))
        self.env_steps = env_steps  # How long the policy had trained.
        self.wrappers = list(wrappers)  # Innermost first. Observations must have passed through them.
        self.generator: torch.Generator | None = None  # With one, actions are sampled, as for a video.
        self._device = torch.device("cpu")
        self.reset()

    @property
    def expects(self) -> str:
        after = f", from the env inside {' inside '.join(self.wrappers)}" if self.wrappers else ""
        return f"one observation of {self.observation_space}{after}"

    def reset(self) -> None:
        """Call at the start of each episode. It clears the policy's memory, and that of `batch` too."""
        self._carry: Tensors | None = None
        self._batch_carry: Tensors | None = None

    def __call__(self, observation: Any, infos: Mapping[Any, Any] | None = None) -> Any:
        """`infos` is for a team whose action masks come in them."""
        spec = self.spec
        if spec.team:
            parts = self._packed(spec.team, observation, infos)
            alive = [agent in observation for agent in spec.team.agents]
        else:
            try:
                checked = spec.layout.checked(self._picked(observation))
            except MisfitError as misfit:
                raise ValueError(f"The policy takes {self.expects}, and observation{misfit}.") from None
            parts, alive = [np.asarray(part)[None] for part in spec.layout.split(checked)], [True]
        first = torch.tensor([self._carry is None])
        actions, self._carry = self._advance([part[None] for part in parts], alive, first, self._carry)
        if spec.team:
            return spec.team.unpacked(actions.numpy()[0], observation)
        if spec.action_layout.nested:
            return spec.action_layout.from_flat(actions.numpy()[0, 0])
        action = actions.numpy()[0, 0].astype(spec.action_space.dtype)
        return action if isinstance(self.action_space, spaces.Discrete) else np.asarray(action)

    def batch(self, observations: Any, first: Any = None, infos: Mapping[Any, Any] | None = None) -> Any:
        """The actions for a batch of observations, nested as a vector env nests them.

        Arrays give arrays, and tensors give tensors on their device. Each row has a memory of its own, which
        lasts from call to call. `first` has a flag for each row, which is set where an episode starts.
        A team's `observations`, `infos` and actions are dicts by agent, each with a batch.
        """
        spec, device = self.spec, _device(observations)
        if spec.team:
            parts = self._packed_batch(spec.team, observations, infos)
            alive = [agent in observations for agent in spec.team.agents]
        else:
            try:
                columns = spec.layout.split(self._picked(observations))
                count = _rows(columns[0])
                pairs = zip(spec.layout.leaves, columns, strict=True)
                parts, alive = [_checked(leaf, column, count)[:, None] for leaf, column in pairs], [True]
            except MisfitError as misfit:
                raise ValueError(
                    f"Each row of a batch is {self.expects}, and observations{misfit}."
                ) from None
        starts = self._starts(first, len(parts[0]))
        actions, self._batch_carry = self._advance(parts, alive, starts, self._batch_carry, device)
        if spec.team:
            rows = [spec.team.unpacked(row, observations) for row in actions.cpu().numpy()]
            each = {a: np.array([row[a] for row in rows], self.action_space[a].dtype) for a in observations}
            return (
                each if device is None else {a: torch.from_numpy(own).to(device) for a, own in each.items()}
            )
        layout = spec.action_layout
        flat = layout.unflattened(actions[:, 0]) if layout.nested else [actions[:, 0]]
        typed = [own.to(torch_dtype(leaf.space.dtype)) for leaf, own in zip(layout.leaves, flat, strict=True)]
        return layout.join([own.numpy() for own in typed] if device is None else typed)

    def _picked(self, observation: Any) -> Any:
        return observation if self.spec.actor_keys is None else picked(observation, self.observation_space)

    def _starts(self, first: Any, count: int) -> Tensor:
        """The checked flags. A batch may change its size if the policy has no memory, or all rows start."""
        if first is None:
            first = torch.full((count,), self._batch_carry is None)
        starts = first if isinstance(first, Tensor) else torch.from_numpy(np.array(first))
        if starts.shape != (count,):
            raise ValueError(
                f"first must have one flag for each of the {count} rows, not {list(starts.shape)}."
            )
        for kept in (self._batch_carry or {}).values():
            if len(kept) != count:
                if not starts.all():
                    raise ValueError(
                        f"The policy remembers a batch of {len(kept)} rows, and this one has {count}. Give "
                        "the same envs in each call, or call policy.reset() before another batch."
                    )
                self._batch_carry = None
        return starts.bool()

    def _packed(self, team: Team, observations: Any, infos: Mapping[Any, Any] | None) -> list[np.ndarray]:
        """One array [agent, ...] for each leaf."""
        _check_agents(team, observations, infos)
        if self.spec.actor_keys is not None:
            observations = {a: picked(each, self.observation_space[a]) for a, each in observations.items()}
        try:
            return team.packed(observations, infos or {})
        except MisfitError as misfit:
            raise ValueError(f"The policy takes one env's observations, and observations{misfit}.") from None

    def _packed_batch(self, team: Team, observations: Any, infos: Mapping[Any, Any] | None) -> list[Any]:
        """One array [row, agent, ...] for each leaf."""
        _check_agents(team, observations, infos)
        by_agent: dict[Any, list[Any]] = {}
        count = None
        for agent, own in observations.items():
            layout = Layout(space := self.observation_space[agent])
            try:
                columns = layout.split(own if self.spec.actor_keys is None else picked(own, space))
                count = count or _rows(columns[0])
                pairs = zip(layout.leaves, columns, strict=True)
                by_agent[agent] = layout.unbatched(
                    [leaf.checked(_array(c), count) for leaf, c in pairs], count
                )
            except MisfitError as misfit:
                raise ValueError(f"In a batch, observations[{agent!r}]{misfit}.") from None
        if not count:
            raise ValueError("A team's batch needs an agent, and at least one row.")
        masks = {a: _array(info[MASK]) for a, info in (infos or {}).items() if MASK in info}
        rows = [
            team.packed(
                {a: own[row] for a, own in by_agent.items()}, {a: {MASK: m[row]} for a, m in masks.items()}
            )
            for row in range(count)
        ]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    @torch.no_grad()
    def _advance(
        self,
        parts: Sequence[Any],
        alive: list[bool],
        first: Tensor,
        carry: Tensors | None,
        device: torch.device | None = None,
    ) -> tuple[Tensor, Tensors]:
        """Each part of the observation is [row, agent, ...], and so are the env's actions."""
        device, shape = device or torch.device("cpu"), (len(first), len(alive))
        if device != self._device:
            self.module, self._device = self.module.to(device), device
        step = {}
        for (name, dtype), part in zip(self.spec.observation_dtypes.items(), parts, strict=True):
            field = part if isinstance(part, Tensor) else torch.from_numpy(np.array(part, dtype, order="C"))
            step[name] = field.to(device, torch_dtype(dtype))
        step["alive"] = torch.tensor(alive, device=device).expand(shape)
        step["first"] = first.to(device)[:, None].expand(shape)
        carry = {name: kept.to(device) for name, kept in (carry or self.module.initial_carry(shape)).items()}
        noise = None if self.generator is None else self.module.noise(shape, self.generator).to(device)
        _, actions, carry = self.module.advance(step, carry, noise)
        return actions, carry


def torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _check_agents(team: Team, observations: Any, infos: Mapping[Any, Any] | None) -> None:
    if not isinstance(observations, Mapping) or observations.keys() - set(team.agents):
        raise ValueError(f"The policy takes a dict of observations by agent: {list(team.agents)}.")
    if team.masks_in_infos and infos is None:
        raise ValueError("This env's action masks are in its infos. Call policy(observations, infos).")


def _device(value: Any) -> torch.device | None:
    """The device of the first tensor in a nested value."""
    if isinstance(value, Tensor):
        return value.device
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return next((device for device in map(_device, parts) if device is not None), None)


def _rows(column: Any) -> int:
    try:
        return len(column)
    except TypeError:
        raise MisfitError(" must have a batch axis first") from None


def _array(column: Any) -> Any:
    return column.numpy(force=True) if isinstance(column, Tensor) else column


def _checked(leaf: Leaf, column: Any, count: int) -> Any:
    """A tensor stays on its device, where only its shape and kind can be checked without waiting."""
    if not isinstance(column, Tensor):
        return leaf.checked(column, count)
    if (found := tuple(column.shape)) != (shape := (count, *(leaf.space.shape or ()))):
        raise MisfitError(f"{leaf.path} must have shape {shape}, not {found}")
    if column.is_floating_point() and not torch_dtype(leaf.space.dtype).is_floating_point:
        return leaf.checked(_array(column.double()), count)
    return column
