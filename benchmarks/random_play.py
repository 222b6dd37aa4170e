"""What uniformly random actions earn in the team envs, as the mean over agents and episodes.

Arguments pick the cases that contain them: python -m benchmarks.random_play highway
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from hydra.utils import call

from rl.envs.dilemmas import Cleanup, Harvest
from rl.envs.gridworld import FIRE
from rl.vec.device.autoreset import AutoresetEnvs


def gridworld(rules: Harvest | Cleanup, firing: bool, episodes: int = 32) -> list[float]:
    torch.manual_seed(0)
    choices = torch.tensor([action for action in range(rules.num_actions) if firing or action != FIRE])
    envs = AutoresetEnvs(rules, episodes, torch.device("cpu"), stagger=False)
    envs.reset([0])
    actions = choices[torch.randint(len(choices), (1000, episodes, 5))]
    return torch.stack([envs.step(step)["rewards"] for step in actions]).sum(0).mean(-1).tolist()


def driving(target: str, episodes: int, **arguments: int) -> list[float]:
    env, generator = call({"_target_": target, **arguments}), np.random.default_rng(0)
    returns = []
    for episode in range(episodes):
        env.reset(seed=episode)
        total = 0.0
        while env.agents:
            actions = {agent: int(generator.integers(env.action_space(agent).n)) for agent in env.agents}
            total += sum(env.step(actions)[1].values())
        returns.append(total / len(env.possible_agents))
    env.close()
    return returns


CASES: dict[str, Callable[[], list[float]]] = {
    "harvest": partial(gridworld, Harvest(), firing=True),
    "harvest, without firing": partial(gridworld, Harvest(), firing=False),
    "cleanup": partial(gridworld, Cleanup(), firing=True),
    "cleanup, without firing": partial(gridworld, Cleanup(), firing=False),
    "highway, two cars": partial(driving, "rl.envs.highway.make_highway", 100, num_agents=2),
    "smarts": partial(driving, "rl.envs.smarts.Smarts", 40),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, play in CASES.items():
        if not sys.argv[1:] or any(text in name for text in sys.argv[1:]):
            returns = play()
            mean, error = statistics.mean(returns), statistics.stdev(returns) / len(returns) ** 0.5
            print(f"{name}: {mean:.1f}, with a standard error of {error:.1f} over {len(returns)} episodes")
