"""Two sequential social dilemmas: Harvest (Perolat et al., 2017) and Cleanup (Hughes et al., 2018)."""

import torch
from torch import Tensor

from rl.envs.gridworld import CLEAN, Gridworld
from rl.envs.unbatched import Unbatched

HARVEST = """
######################################
#   a    a    a    P   a         a   #
#  aaa  aaa  aaa      aaa   P   aaa  #
# aaaaa  a  aaaaa    aaaaa     aaaaa #
#  aaa       aaa  P   aaa       aaa  #
#   a         a        a    a    a   #
#     P  a        a        aaa     a #
# a     aaa      aaa   P  aaaaa   aaa#
#aaa   aaaaa  P   a        aaa     a #
# a     aaa                 a  P     #
#   a    a    a    P   a         a   #
#  aaa       aaa      aaa       aaa  #
# aaaaa     aaaaa    aaaaa  a  aaaaa #
#  aaa   P   aaa      aaa  aaa  aaa  #
#   a         a   P    a    a    a   #
######################################
"""

CLEANUP = """
##################
#rrrrr       aaaa#
#wwwww      aaaaa#
#rrrrr  P    aaaa#
#wwwwww     aaaaa#
#rrrrr   P   aaaa#
#wwwww      aaaaa#
#rrrrr    P  aaaa#
#wwwww      aaaaa#
#rrrrr  P    aaaa#
#wwwwwr     aaaaa#
#rrrrr   P   aaaa#
#wwwww      aaaaa#
#rrrrr    P  aaaa#
#wwwwwr     aaaaa#
#rrrrr  P    aaaa#
#wwwww      aaaaa#
#rrrrr   P   aaaa#
#wwwww      aaaaa#
#rrrrr    P  aaaa#
#wwwwwr     aaaaa#
#rrrrr  P    aaaa#
#wwwww      aaaaa#
#rrrrr       aaaa#
##################
"""


class Harvest(Gridworld):
    """Apples regrow only near other apples, so a patch that is eaten bare stays bare."""

    def __init__(self, num_agents: int = 5, max_episode_steps: int = 1000, layout: str = HARVEST) -> None:
        super().__init__(layout, num_agents, max_episode_steps)
        places = torch.stack([self.apple_cells // self.stride, self.apple_cells % self.stride], -1)
        self._nearby = ((places.unsqueeze(1) - places).square().sum(-1) <= 2**2).float()
        self._chances = torch.tensor([0, 0.005, 0.02, 0.05])  # For 0, 1, 2, and 3 or more apples nearby.

    def grown(self, apples: Tensor, waste: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        return self._chances[(apples.float() @ self._nearby).long().clamp_max(3)], waste


class Cleanup(Gridworld):
    """Apples grow only while the river is clean enough, and cleaning it earns nothing."""

    num_actions, starts_with_apples = CLEAN + 1, False
    APPLE_CHANCE, WASTE_CHANCE, DEPLETED = 0.05, 0.5, 0.4

    def __init__(self, num_agents: int = 5, max_episode_steps: int = 1000, layout: str = CLEANUP) -> None:
        super().__init__(layout, num_agents, max_episode_steps)

    def grown(self, apples: Tensor, waste: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        coin, pick = uniforms.split(1, 1)
        room = (1 - waste.sum(1, keepdim=True) / (self.DEPLETED * len(self.river_cells))).clamp_min(0)
        ranks = (~waste).cumsum(1)  # For a uniform choice among the clean cells.
        picked = ranks == (pick * ranks[:, -1:]).long() + 1
        return self.APPLE_CHANCE * room, waste | (picked & (coin < self.WASTE_CHANCE) & (room > 0))


def harvest(num_agents: int = 5, max_episode_steps: int = 1000, render_mode: str | None = None) -> Unbatched:
    """`Harvest` as a PettingZoo env."""
    return Unbatched(Harvest(num_agents, max_episode_steps), render_mode)


def cleanup(num_agents: int = 5, max_episode_steps: int = 1000, render_mode: str | None = None) -> Unbatched:
    """`Cleanup` as a PettingZoo env."""
    return Unbatched(Cleanup(num_agents, max_episode_steps), render_mode)
