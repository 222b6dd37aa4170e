"""The env steps that PPO needs on a task where only a privileged critic can see why its rewards are noisy.

A point walks to the origin, and pays its distance at each step. Each episode also has a wage, which is drawn
at its start and added to every reward. The wage changes nothing about the best actions, and the actor never
sees it. A critic that sees it takes it out of the advantages. To any other critic it is noise.

The learning rate was chosen from 3e-4, 1e-3 and 3e-3 on the seeds 100 and 101, where no other served either
critic clearly better. With `env.spread=0` there are no wages, and the privileged critic has no advantage.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

import rl
from rl.core.callback import Callback, RunView
from rl.core.rows import Tensors
from rl.envs.batched import TorchEnv

CRITICS = {"privileged": "[position,wage]", "blind": "[position]"}
GOOD = -5.0  # The return without wages. Walking straight earns about -2.4, and standing still -24.
_MOST_STEPS = 200_000
_SETTINGS = (
    "vec=gpu vec.num_envs=64 agent.rollout_steps=16 agent.minibatch_size=256 agent.epochs=4 agent.gamma=0.9 "
    "agent.learning_rate=1e-3 agent.actor_keys=[position] compile=false logger=none checkpoint.every=0 "
    "threads=1 eval.every=2048 eval.episodes=64 +eval.envs.unpaid.spread=0"
)


class Wages(TorchEnv):
    """The wage is uniform between -`spread` and `spread`."""

    observation_space = spaces.Dict(
        position=spaces.Box(-1, 1, (2,), np.float32), wage=spaces.Box(-1, 1, (1,), np.float32)
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    max_episode_steps, num_uniforms = 32, 3

    def __init__(self, spread: float = 3.0) -> None:
        self.spread = spread

    def start(self, uniforms: Tensor) -> Tensors:
        return {"position": 2 * uniforms[:, :2] - 1, "wage": 2 * uniforms[:, 2:] - 1}

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        position = (state["position"] + 0.1 * actions).clamp(-1, 1)
        rewards = self.spread * state["wage"][:, 0] - position.norm(dim=-1)
        return state | {"position": position}, rewards, torch.zeros_like(rewards, dtype=torch.bool)

    def observe(self, state: Tensors) -> Tensors:
        return state


class _StopWhenGood(Callback):
    def on_evaluation(self, run: RunView, scores: dict[str, float]) -> None:
        if scores["eval/unpaid/return"] >= GOOD:
            run.stop()


def steps_to_learn(critic: str, seed: int, *overrides: str, most: int = _MOST_STEPS) -> float:
    """Env steps until an evaluation without wages first earns `GOOD`. Infinite if `most` are too few."""
    chosen = f"agent.critic_keys={CRITICS[critic]}", f"seed={seed}", f"total_steps={most}", *overrides
    with tempfile.TemporaryDirectory() as folder:
        keys = {"env": Wages, "callbacks": [_StopWhenGood()], "folder": Path(folder, "run")}
        summary = rl.fit(*_SETTINGS.split(), *chosen, **keys).summary
    return summary["env_steps"] if summary["env_steps"] < most else math.inf


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.privileged", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10)))
    parser.add_argument("overrides", nargs="*", help="for both critics, such as env.spread=0")
    options = parser.parse_args()
    steps = {c: [steps_to_learn(c, seed, *options.overrides) for seed in options.seeds] for c in CRITICS}
    print(f"\nEnv steps to a return of {GOOD}, on the seeds {options.seeds}")
    for critic, each in steps.items():
        print(f"  {critic:12}median {statistics.median(each):9,.0f}   {' '.join(f'{n:,.0f}' for n in each)}")


if __name__ == "__main__":
    main()
