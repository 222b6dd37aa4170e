"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from rl.buffers.uniform import UniformBuffer
from rl.compile.host_call import HostCall
from rl.core.agent import Needs, Progress
from rl.core.checks import Count, checked, choice
from rl.core.envs import INFO, info_shapes
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Transitions, valid_transitions
from rl.core.spaces import GOALS
from rl.core.spec import EnvSpec
from rl.ops.returns import n_step_returns

ACHIEVED, DESIRED = (f"observation[{key!r}]" for key in GOALS)
_FAILED = "failed"  # A further field: the step from this row ended its episode, and not by its goal.
_GOLDEN = 0.618034  # Multiples of the golden ratio spread evenly over [0, 1), for any shape of round.


class HindsightBuffer(UniformBuffer):
    """Uniform replay, in which most of a batch gets a goal that its episode has achieved.

    The episodes' bounds are kept on the host, where `goal_rules` runs too: see `rl.envs.goals`.
    """

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        needs: Needs,
        device: torch.device,
        seed: int,
        goal_rules: Any,
        capacity: Count | None = None,
        storage: str = "auto",
        strategy: Annotated[str, choice("future", "final", "episode")] = "future",
        goals_per_step: Count = 4,
        info_keys: Sequence[Any] = (),
    ) -> None:
        for misfit, why in (
            (needs.on_policy, "an on-policy agent. Use a replay agent, such as sac or dqn"),
            (
                needs.window,
                "an agent with memory, whose stored states have seen the real goal. Set agent.memory=0",
            ),
            (spec.finals, "envs that reset within a step and so drop the last achieved goal. Use vec=sync"),
        ):
            if misfit:
                raise ConfigError(f"buffer=her cannot serve {why}.")
        super().__init__(spec, needs, device, seed, capacity, storage)
        self.info_keys, self._rules = list(info_shapes(info_keys).items()), goal_rules
        self._strategy = strategy
        self._ratio = goals_per_step
        self._relabelled = round(needs.batch_size * self._ratio / (self._ratio + 1))
        # Each row's episode number, and each episode's first and last row, all counted over the whole run.
        shape = self.ring.length, spec.num_envs
        self._episodes, self._firsts, self._lasts = (np.zeros(shape, np.int64) for _ in range(3))
        self._tables = [torch.from_numpy(table) for table in (self._episodes, self._firsts, self._lasts)]
        self._judge = HostCall(self._judged)

    def add(self, rows: Tensors, progress: Progress) -> None:
        super().add(rows | {_FAILED: self._failures(rows)}, progress)
        self.rollout = rows
        first, length = rows["first"][..., 0].numpy(force=True).copy(), self.ring.length
        numbers = int(self.ring.rows_held[1]) + np.arange(1 - len(first), 1)[:, None]
        envs = np.arange(self.ring.num_envs)
        before = self._episodes[numbers[0] % length, envs]
        first[0] &= self._firsts[before % length, envs] != numbers[0]  # Row 0 was added last round.
        self._episodes[numbers % length, envs] = episodes = before + first.cumsum(0)
        np.maximum.at(self._firsts, (episodes % length, envs), numbers * first)
        np.maximum.at(self._lasts, (episodes % length, envs), numbers)

    def _failures(self, rows: Tensors) -> Tensor:
        valid = valid_transitions(rows).numpy(force=True)
        after = {name: field.numpy(force=True)[1:][valid] for name, field in rows.items()}
        failed = np.zeros(rows["first"].shape, bool)
        if valid.any():
            goals = after[ACHIEVED], rows[DESIRED].numpy(force=True)[:-1][valid]
            infos = {key: after[INFO + key] for key, _ in self.info_keys}
            reached = self._rules.check(*goals, infos, after["rewards"], after["terminated"])
            failed[:-1][valid] = after["terminated"] & ~reached
        return torch.from_numpy(failed).to(rows["first"].device)

    @property
    def as_sampled(self) -> Tensors:
        """The round as normalisers should see it, with as many achieved goals as a batch has."""
        rows, shape = self.rollout, self.rollout["first"].shape
        counts = torch.arange(shape.numel(), device=rows["first"].device) + self.steps_added
        real = (counts.double() * _GOLDEN % 1 < 1 / (self._ratio + 1)).view(
            *shape, *[1] * (rows[DESIRED].ndim - 3)
        )
        return rows | {DESIRED: rows[DESIRED].where(real, rows[ACHIEVED].roll(-1, 0).to(rows[DESIRED].dtype))}

    def sample(self) -> tuple[Transitions, Tensor]:
        batch, slots = super().sample()
        del batch.observations[_FAILED], batch.next_observations[_FAILED]
        chosen = slots[: self._relabelled]
        (goals,) = self.ring.read(self._goal_slots(chosen.cpu()).to(self.device), ACHIEVED)
        rewards, discounts = self._returns(chosen, goals[:, 0])
        for field, values in (
            (batch.observations[DESIRED], goals),
            (batch.next_observations[DESIRED], goals),
            (batch.rewards, rewards),
            (batch.discounts, discounts),
        ):
            field[: len(chosen)] = values
        return batch, slots

    def _goal_slots(self, slots: Tensor) -> Tensor:
        """For each transition, the slot of its new goal: a stored row of its episode, but not the first."""
        (oldest, newest), length = (row.cpu() for row in self.ring.rows_held), self.ring.length
        episodes, firsts, lasts = (table.view(-1) for table in self._tables)
        count = self.ring.num_envs
        places, envs = slots // count, slots % count
        episode = episodes[slots] % length * count + envs
        rows = last = lasts[episode]
        if self._strategy != "final":
            row = newest - (newest - places) % length
            least = row + 1 if self._strategy == "future" else (firsts[episode] + 1).maximum(oldest)
            draws = torch.randint(2**62, slots.shape, generator=self._generator, device=self.device)
            rows = least + draws.cpu() % (last + 1 - least)
        return rows * count + envs

    def _returns(self, slots: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
        """The n-step rewards and discounts, recomputed for these goals."""
        ring, names = self.ring, [f"extra.{INFO}{key}" for key, _ in self.info_keys]
        window = slots + ring.num_envs * torch.arange(ring.n_step, device=self.device).unsqueeze(-1)
        held, failed = ring.read(window, "valid", f"extra.{_FAILED}")
        valid, like = (~held).cumsum(0) == 0, torch.zeros(2, *held.shape, device=self.device)
        rewards, reached = self._judge(
            like, valid, goals, *ring.read(window + ring.num_envs, ACHIEVED, *names)
        )
        continues = ~((reached > 0) | (failed & valid))
        if len(window) == 1:
            return rewards[0], continues[0] * ring.gamma
        return n_step_returns(rewards, valid, continues, ring.gamma)[:2]

    def _judged(self, *tensors: Tensor) -> Tensor:
        """What the env's methods say of the valid steps: their rewards, and whether they reach the goals."""
        valid, goals, *fields = (tensor.numpy(force=True) for tensor in tensors)
        achieved, *infos = (field[valid] for field in fields)
        named = {key: values for (key, _), values in zip(self.info_keys, infos, strict=True)}
        results = np.zeros((2, *valid.shape), np.float32)
        results[0][valid], results[1][valid] = self._rules(achieved, goals[valid.nonzero()[1]], named)
        return torch.from_numpy(results)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        filled = state["ring"]["head"] + 1
        tables = self._episodes, self._firsts, self._lasts
        return state | {"episodes": [torch.from_numpy(table[:filled]) for table in tables]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for table, saved in zip((self._episodes, self._firsts, self._lasts), state["episodes"], strict=True):
            table[: len(saved)] = saved.numpy()
