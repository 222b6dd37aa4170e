"""What uniformly random actions earn in the two gridworlds: each agent's mean return over 32 episodes."""

import torch

from rl.envs.dilemmas import Cleanup, Harvest
from rl.envs.gridworld import FIRE
from rl.vec.device import AutoresetEnvs

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for rules in (Harvest(), Cleanup()):
        every = torch.arange(rules.num_actions)
        for name, choices in (("all actions", every), ("without firing", every[every != FIRE])):
            envs = AutoresetEnvs(rules, 32, torch.device("cpu"), stagger=False)
            envs.reset([0])
            actions = choices[torch.randint(len(choices), (1000, 32, 5))]
            total = sum(envs.step(step)["rewards"].mean().item() for step in actions)
            print(f"{type(rules).__name__}, {name}: {total:.1f}")
