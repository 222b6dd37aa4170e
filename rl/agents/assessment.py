"""Policy checkpoints (Fujimoto et al., 2023): learning waits while the policy plays a few episodes.

The policy with the highest minimum return so far is kept for evaluation. An assessment ends early once an
episode falls below that minimum. The updates that were put off during the assessment then take place.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rl.core import checks
from rl.core.changes import Key
from rl.core.rows import Tensors, real_steps
from rl.system import distributed, ranks

_LONGEST_WAIT = 10_000  # Steps of each sub-env without an episode's end, after which learning goes on.


class Assessment(nn.Module):
    """An assessment lasts one episode at first, and up to `episodes` from env step `longer_from` on."""

    returns: Tensor
    fresh_on_warm_start = ("returns",)

    def __init__(self, num_envs: int, episodes: int, longer_from: int) -> None:
        super().__init__()
        self._episodes, self._longer_from = episodes, longer_from
        self._state: dict[str, Any] = {
            "best": -math.inf,
            "worst": math.inf,
            "played": 0,
            "waited": 0,
            "long": False,
        }
        self.register_buffer("returns", torch.zeros(num_envs, dtype=torch.float64))

    def changeable_keys(self) -> dict[str, Key]:
        """Assessments cannot be turned on or off, since only an agent that has them keeps a second policy."""
        keys = {
            "assessed_episodes": Key([(self, "_episodes")], checks.whole),
            "assess_from": Key([(self, "_longer_from")]),
        }
        return keys if self._episodes else {}

    def after(self, rows: Tensors, env_steps: int, counts: bool) -> tuple[bool, bool]:
        """Whether learning goes on after this round, and whether the policy is to be kept first.

        `counts` is false during the random warm-up, whose episodes are ignored.
        """
        state, ended = self._state, self._ended(rows)
        if not counts:
            return True, False
        state["waited"] = 0 if ended else state["waited"] + len(rows["first"]) - 1
        state["played"], state["worst"] = state["played"] + len(ended), min([state["worst"], *ended])
        keeps = state["worst"] >= state["best"] and state["played"] >= (
            self._episodes if state["long"] else 1
        )
        keeps |= state["waited"] >= _LONGEST_WAIT  # If episodes never end, keep the newest policy.
        if not keeps and state["worst"] >= state["best"]:
            return False, False
        if keeps and state["played"]:
            state["best"] = state["worst"]
        if not state["long"] and env_steps >= self._longer_from:  # A minimum over more episodes is lower.
            state["long"], state["best"] = True, state["best"] - 0.1 * abs(state["best"])
        state |= {"worst": math.inf, "played": 0, "waited": 0}
        return True, keeps

    def _ended(self, rows: Tensors) -> list[float]:
        """The returns of the episodes that ended in the round, on any rank."""
        rewards = rows["rewards"][1:].where(real_steps(rows), 0.0)[..., 0]
        ends, found = (rows["terminated"][1:] | rows["truncated"][1:])[..., 0], []
        for reward, end, first in zip(rewards, ends, rows["first"][1:, :, 0], strict=True):
            found.append(self.returns.add_(reward).where(end, math.inf))
            self.returns.masked_fill_(end | first, 0)
        every = self.returns.new_zeros(ranks.count(), *rewards.shape)
        every[ranks.rank()] = torch.stack(found)
        return [value for value in distributed.all_reduce_sum(every).flatten().tolist() if value < math.inf]

    def get_extra_state(self) -> dict[str, Any]:
        return dict(self._state)

    def set_extra_state(self, state: Any) -> None:
        self._state = dict(state)
