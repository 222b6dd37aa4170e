"""Blind Cliffwalk (Schaul et al., 2016): the updates that each buffer needs to learn the true values.

In each of n states one action moves on and the other ends the episode; only the last move pays.
The buffer holds the episodes of all 2^n action sequences, so one transition in 2^(n+1) has a reward.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete

from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer
from rl.core.agent import Needs, Progress
from rl.core.spec import EnvSpec

FIGURE = Path(__file__).resolve().parents[1] / "docs/cliffwalk.png"


def episodes(states: int, random: np.random.Generator) -> dict[str, torch.Tensor]:
    """Rows of one stream. The right action in state s is s % 2."""
    rows = []
    for plan in random.permutation(list(itertools.product((0, 1), repeat=states))).tolist():
        for state, action in enumerate(plan):
            rows.append((state, action, 0.0, state == 0, False))
            if action != state % 2 or state == states - 1:
                rows.append((0, 0, float(action == state % 2), False, True))
                break
    names = ("observation", "actions", "rewards", "first", "terminated")
    return {
        name: torch.tensor(column).view(-1, 1, 1)
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }


def updates_to_learn(states: int, prioritized: bool, seed: int) -> int:
    """Tabular Q-learning, one transition at a time with step size 1/4, to a mean squared error of 0.001."""
    random, gamma = np.random.default_rng(seed), 1 - 1 / states
    rows = episodes(states, random)
    common: Any = (
        EnvSpec(Discrete(states), Discrete(2)),
        Needs(False, 1, 1, 1, 1, gamma),
        torch.device("cpu"),
        seed,
    )
    capacity = len(rows["first"])
    buffer = PrioritizedBuffer(*common, capacity) if prioritized else UniformBuffer(*common, capacity)
    buffer.add(rows, Progress(capacity, 0, 0))
    true, q = np.zeros((states, 2)), random.normal(0, 0.1, (states, 2))
    true[range(states), np.arange(states) % 2] = gamma ** np.arange(states)[::-1]
    updates = 0
    while np.square(q - true).mean() >= 1e-3:
        batch, slots = buffer.sample()
        pair = int(batch.observations["observation"]), int(batch.actions)
        best_next = q[int(batch.next_observations["observation"])].max()
        error = batch.rewards.item() + batch.discounts.item() * best_next - q[pair]
        q[pair] += 0.25 * batch.weights.item() * error
        buffer.update_priorities(slots, torch.tensor([[error]]))
        updates += 1
    return updates


def main() -> None:
    from matplotlib.figure import Figure

    sizes, figure = np.arange(4, 11), Figure((5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, prioritized in (("buffer=uniform", False), ("buffer=per", True)):
        counts = np.array([[updates_to_learn(int(n), prioritized, seed) for seed in range(5)] for n in sizes])
        print(label, dict(zip(sizes.tolist(), np.median(counts, 1).tolist(), strict=True)))
        axes.plot(sizes, np.median(counts, 1), "o-", label=label)
        axes.fill_between(sizes, counts.min(1), counts.max(1), alpha=0.2)
    axes.set(
        xlabel="States", ylabel="Updates to learn the true values", yscale="log", title="Blind Cliffwalk"
    )
    axes.legend(frameon=False)
    figure.savefig(FIGURE, dpi=130)


if __name__ == "__main__":
    main()
