"""Training speed on the same work: RL Zoo's settings, with gSDE off and constant schedules.

Each contender lives in its own process and trains on for a turn at a time. Its first turn, which
holds any compiling from an empty cache, is stated apart.
"""

import statistics
import sys
import time
from functools import partial
from typing import Any, NamedTuple

from benchmarks.common import best, compare, rate, show
from benchmarks.turns import manyfold, trained_in_turns

TURNS = 5


class Task(NamedTuple):
    algorithm: str
    env: str
    num_envs: int
    turn_steps: int
    theirs: dict[str, Any]
    ours: str

    @property
    def overrides(self) -> str:
        return f"env=gym env.id={self.env} vec.num_envs={self.num_envs} {self.ours}"


_PPO = "agent=ppo agent.normalize_observations=false agent.normalize_rewards=false"
TASKS = {
    "ppo-pendulum": Task(
        *("PPO", "Pendulum-v1", 4, 4096),
        {"n_steps": 1024, "batch_size": 64, "n_epochs": 10, "gamma": 0.9, "learning_rate": 1e-3},
        f"{_PPO} agent.rollout_steps=1024 agent.minibatch_size=64 agent.epochs=10 agent.gamma=0.9 "
        "agent.learning_rate=1e-3",
    ),
    "ppo-cartpole": Task(
        *("PPO", "CartPole-v1", 8, 4096),
        {
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": 1e-3,
        },
        f"{_PPO} agent.rollout_steps=32 agent.minibatch_size=256 agent.epochs=20 agent.gamma=0.98 "
        "agent.gae_lambda=0.8 agent.learning_rate=1e-3",
    ),
    "dqn-cartpole": Task(
        *("DQN", "CartPole-v1", 1, 1024),
        {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
        | {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        | {
            "exploration_initial_eps": 0.04,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
        "agent=dqn agent.learning_rate=2.3e-3 agent.batch_size=64 buffer.capacity=100_000 "
        "agent.target_period=128 agent.rollout_steps=256 agent.replay_ratio=0.5 "
        "agent.exploration_fraction=0 agent.final_epsilon=0.04",
    ),
    "sac-pendulum": Task(
        *("SAC", "Pendulum-v1", 1, 128),
        {"learning_rate": 1e-3},
        "agent=sac agent.learning_rate=1e-3 agent.learning_starts=100",
    ),
    "tqc-pendulum": Task(*("TQC", "Pendulum-v1", 1, 64), {}, "agent=tqc agent.learning_starts=100"),
    "crossq-pendulum": Task(
        *("CrossQ", "Pendulum-v1", 1, 66),
        {"policy_kwargs": {"net_arch": [256, 256]}},
        "agent=crossq critic_net.hidden=[256,256] agent.learning_starts=100",
    ),
    "sac-her-maze": Task(
        *("SAC", "gymnasium_robotics:PointMaze_UMaze-v3", 1, 200),
        {"learning_starts": 300},  # Its hindsight needs a whole episode.
        "agent=sac buffer=her agent.learning_starts=300",
    ),
}


def peer(library: str, threads: int, task: Task, pipe: Any) -> None:
    import torch
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    algorithm = getattr(__import__(library), task.algorithm)
    policy, settings = "MlpPolicy", task.theirs
    if "buffer=her" in task.ours:
        policy, settings = "MultiInputPolicy", settings | {"replay_buffer_class": HerReplayBuffer}
    model = algorithm(policy, make_vec_env(task.env, task.num_envs, seed=0), seed=0, **settings)
    while steps := pipe.recv():
        before, began = model.num_timesteps, time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        model.predict(model.observation_space.sample())  # JAX runs ahead; this waits for the updates.
        pipe.send((model.num_timesteps - before) / (time.perf_counter() - began))


def arithmetic_limit() -> float:
    """SAC updates a second on one core, counting only its 16 large products at the best matmul speed."""
    import numpy as np
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    array, tensor = np.ones((512, 512), np.float32), torch.ones(512, 512)
    onednn = partial(torch.ops.mkldnn._linear_pointwise, tensor, tensor, None, "none", [], "")
    products = [lambda: array @ array, lambda: tensor @ tensor, onednn]
    with threadpool_limits(1):
        return max(rate(product) for product in products * 3) * 8 / 16


def main(names: list[str]) -> None:
    for name in names:
        task = TASKS[name]
        contrib = task.algorithm in ("TQC", "CrossQ")
        recent = contrib or "buffer=her" in task.ours
        makers = {} if recent else {"SBX": partial(peer, "sbx", 1, task)}  # JAX takes every core.
        for threads in (1, 2):
            makers[f"SB3, threads={threads}"] = partial(
                peer, "sb3_contrib" if contrib else "stable_baselines3", threads, task
            )
            makers[f"Manyfold eager, threads={threads}"] = partial(
                manyfold, f"{task.overrides} compile=false threads={threads}"
            )
            if threads == 1 or task.algorithm != "PPO":  # Too small to share out.
                makers[f"Manyfold compiled, threads={threads}"] = partial(
                    manyfold, f"{task.overrides} compile=true threads={threads}"
                )
        samples, first = trained_in_turns(makers, task.turn_steps, TURNS)
        show(name, samples, "steps a second")
        for label in first:
            if "SBX" in label or "compiled" in label:
                extra = first[label] - 2 * task.turn_steps / statistics.median(samples[label])
                print(f"  {label}: about {extra:.0f} s of compiling")
        ppo, sb3, compiled = task.algorithm == "PPO", best(samples, "SB3"), best(samples, "Manyfold compiled")
        compare("eager over SB3", best(samples, "Manyfold eager"), sb3, 2 if ppo else None)
        compare("compiled over SB3", compiled, sb3, 4 if ppo else 2 if recent else None)
        if not recent:
            compare("compiled over SBX", compiled, samples["SBX"], 1 if ppo else 1.5)
        if name == "sac-pendulum":
            limit = arithmetic_limit()
            for threads in (1, 2):
                share = statistics.median(samples[f"Manyfold compiled, threads={threads}"]) / (
                    threads * limit
                )
                print(f"  threads={threads}: {share:.0%} of the arithmetic limit ({threads * limit:.0f})")


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
