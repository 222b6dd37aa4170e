"""Level-based foraging with full sight, batched in torch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl.core.errors import ConfigError
from rl.core.rows import Tensors
from rl.envs.batched import TorchEnv
from rl.envs.lbf import Foraging

_LOAD = 5


class BatchedForaging(TorchEnv):
    """Takes the arguments of `Foraging`. Positions are (row, column), and an eaten food has level 0."""

    def __init__(self, id: str, kwargs: Mapping[str, Any] | None = None) -> None:
        real = Foraging(id, kwargs)
        game = real.game
        others = sorted((kwargs or {}).keys() - {"max_episode_steps", "penalty", "render_mode"})
        if others or game.sight < max(game.field_size) or "-grid" in id:
            what = f"env.kwargs.{others[0]}" if others else f"the view of {id}"
            raise ConfigError(f"The batched foraging of vec=gpu lacks {what}. Use vec=subproc.")
        self.agents, self.max_episode_steps = tuple(real.possible_agents), real.max_episode_steps
        self.observation_space, self.action_space = game.observation_space[0], game.action_space[0]
        self._foods, self._cooperative, self._penalty = game.max_num_food, game.force_coop, game.penalty
        count, (rows, self._columns) = len(self.agents), game.field_size
        self.num_uniforms = 2 * (count + self._foods)
        self._cells = torch.cartesian_prod(torch.arange(rows), torch.arange(self._columns))
        self._corner = torch.tensor([rows - 1, self._columns - 1])
        self._inner = ((self._cells > 0) & (self._cells < self._corner)).all(-1)
        self._moves = torch.tensor([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1], [0, 0]])
        self._views = torch.tensor(
            [[observer, *(n for n in range(count) if n != observer)] for observer in range(count)]
        )

    def _picked(self, allowed: Tensor, uniforms: Tensor) -> Tensor:
        """A uniform choice among the allowed cells."""
        ranks = allowed.cumsum(1)
        return self._cells[
            (ranks <= (uniforms * ranks[:, -1:]).long()).sum(1).clamp_max(len(self._cells) - 1)
        ]

    def start(self, uniforms: Tensor) -> Tensors:
        count = len(self.agents)
        places, for_levels, spots, for_sizes = uniforms.split([count, count, self._foods, self._foods], 1)
        free, players, foods, fits = torch.ones_like(self._inner).expand(len(uniforms), -1), [], [], []
        for draw in places.split(1, 1):
            players.append(self._picked(free, draw))
            free = free & (self._cells != players[-1].unsqueeze(1)).any(-1)
        free = free & self._inner
        for draw in spots.split(1, 1):
            fits.append(free.any(1))
            foods.append(self._picked(free, draw))
            free = free & ((self._cells - foods[-1].unsqueeze(1)).abs().sum(-1) > 2)
        levels, few = 1 + (for_levels < 0.5).long(), min(count, 3)
        most = few + (few - (levels == 1).sum(1, keepdim=True)).clamp_min(0)  # The three lowest levels' sum.
        sizes = (most if self._cooperative else 1 + (for_sizes * most).long()) * torch.stack(fits, 1)
        places_ = {"players": torch.stack(players, 1), "foods": torch.stack(foods, 1)}
        return places_ | {"levels": levels, "sizes": sizes, "total": sizes.sum(1, keepdim=True)}

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        players, levels, sizes = state["players"], state["levels"], state["sizes"]

        def food_at(places: Tensor, distance: int) -> Tensor:
            """Whether each food lies at this distance from each position, [env, agent, food]."""
            gaps = (places.unsqueeze(2) - state["foods"].unsqueeze(1)).abs().sum(-1)
            return (gaps == distance) & (sizes > 0).unsqueeze(1)

        targets = (players + self._moves[actions]).clamp_min(0).minimum(self._corner)
        targets = players.where(food_at(targets, 0).any(-1, keepdim=True), targets)
        alone = (targets.unsqueeze(1) == targets.unsqueeze(2)).all(-1).sum(-1, keepdim=True) == 1
        # Foods lie so far apart that a player is beside one at most.
        efforts = (food_at(players, 1) & (actions == _LOAD).unsqueeze(-1)) * levels.unsqueeze(-1)
        strengths = efforts.sum(1)
        loaded = strengths >= sizes
        shares = (sizes * loaded / (strengths * state["total"]).clamp_min(1)).unsqueeze(1)
        rewards = (efforts * shares).sum(-1) - self._penalty * ((efforts > 0) & ~loaded.unsqueeze(1)).any(-1)
        left = sizes * ~loaded
        return state | {"players": targets.where(alone, players), "sizes": left}, rewards, left.sum(1) == 0

    def observe(self, state: Tensors) -> Tensor:
        """The remaining foods in reading order, and then the players, with the observer first."""
        foods, there = state["foods"], state["sizes"] > 0
        cells = foods[..., 0] * self._columns + foods[..., 1]
        ranks = ((cells.unsqueeze(1) < cells.unsqueeze(2)) & there.unsqueeze(1)).sum(-1)
        slots = (
            ranks.unsqueeze(1) == torch.arange(self._foods, device=ranks.device).unsqueeze(-1)
        ) & there.unsqueeze(1)
        places = (slots.unsqueeze(-1) * (foods + 1).unsqueeze(1)).sum(2) - 1
        seen = torch.cat([places, (slots * state["sizes"].unsqueeze(1)).sum(2, keepdim=True)], -1).flatten(1)
        players = torch.cat([state["players"], state["levels"].unsqueeze(-1)], -1)[:, self._views].flatten(2)
        return torch.cat([seen.unsqueeze(1).expand(-1, len(self.agents), -1), players], -1).float()
