"""Time outside the simulator beside rsl_rl: 4,096 envs x 24 steps, with networks of 512, 256 and 128.

The env costs nothing, and has Go1's sizes. All take turns of one round on one pinned core.
`python -m benchmarks.robot_speed [--turns N] [--envs N] [KEY=VALUE ...]`
"""

import argparse
import os
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from benchmarks import rsl_peer
from benchmarks.common import best, compare, show
from benchmarks.turns import manyfold, trained_in_turns
from rl.envs.batched import TorchSimulator

SIZES, ACTIONS, EPISODE = {"state": 48, "privileged_state": 123}, 12, 1000
OURS = (
    "env=pendulum ~env.id ~env.kwargs env._target_=benchmarks.robot_speed.Replayed vec=gpu tuned_vec=none "
    "device=cpu eval.episodes=0"
)


class Replayed(TorchSimulator):
    """Cycles through a few steps of noise. Some sub-envs time out at each, and give a last observation."""

    observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (n,)) for key, n in SIZES.items()})
    action_space = spaces.Box(-np.inf, np.inf, (ACTIONS,))

    def __init__(self, num_envs: int, device: Any) -> None:
        draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        self._observations = [{key: draw(num_envs, n) for key, n in SIZES.items()} for _ in range(7)]
        self._rewards, self._ages = draw(7, num_envs), torch.arange(num_envs, device=device)
        self._never, self._steps = torch.zeros(num_envs, dtype=torch.bool, device=device), 0

    def reset(self, seed: int) -> dict[str, Tensor]:
        return self._observations[0]

    def step(self, actions: Tensor) -> Any:
        self._steps += 1
        place, timed_out = self._steps % 7, (self._ages + self._steps) % EPISODE == 0
        extras = {"final_obs": self._observations[place - 1]}
        return self._observations[place], self._rewards[place], self._never, timed_out, extras


class ForRslRl:
    num_actions, device, cfg = ACTIONS, "cpu", None

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self._env = num_envs, Replayed(num_envs, "cpu")
        self._wrap = partial(TensorDict, batch_size=[num_envs])

    def get_observations(self) -> Any:
        return self._wrap(self._env.reset(0))

    def step(self, actions: Tensor) -> Any:
        observations, rewards, _, timed_out, _ = self._env.step(actions)
        return self._wrap(observations), rewards, timed_out.long(), {"time_outs": timed_out}


def peer(work: rsl_peer.Work, compiled: bool, pipe: Any) -> None:
    runner = rsl_peer.runner(ForRslRl(work.num_envs), work, 0, compiled)
    while steps := pipe.recv():
        began = time.perf_counter()
        runner.learn(steps // work.round_steps)
        pipe.send(steps / (time.perf_counter() - began))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    work = rsl_peer.Work(given.envs, *SIZES)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    makers = {
        "rsl_rl": partial(peer, work, False),
        "rsl_rl with torch.compile": partial(peer, work, True),
        "Manyfold": partial(manyfold, " ".join([OURS, *work.overrides(), *given.overrides])),
    }
    speeds, _ = trained_in_turns(makers, work.round_steps, given.turns)
    show(
        "A round",
        {name: [work.round_steps / each for each in own] for name, own in speeds.items()},
        "seconds",
    )
    # Their speed over ours is our time over theirs.
    compare(
        "Our time over the faster rsl_rl's (target: at most 0.8)", best(speeds, "rsl"), speeds["Manyfold"]
    )


if __name__ == "__main__":
    main()
