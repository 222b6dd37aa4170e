"""Stepping envs: speed beside the peers, growth with the number of envs, and memory."""

import itertools
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import psutil

from benchmarks.common import best, command, compare, in_turns, rate, show
from rl.envs.gym import make_gym
from rl.system.resources import usable_cores
from rl.vec import make_vec

# The env, how many, and the targets for subproc over the process peers and sync over Gymnasium's.
CASES = [("Pendulum-v1", 4, 6, 1.25), ("CartPole-v1", 32, 12, 1.25), ("HalfCheetah-v5", 8, 3, None)]
TURNS = 21


def stepper(envs: Any, name: str, count: int) -> Callable[[], float]:
    space = gymnasium.vector.utils.batch_space(gymnasium.make(name).action_space, count)
    space.seed(0)
    actions = itertools.cycle([space.sample() for _ in range(101)])
    envs.reset()
    return partial(rate, lambda: envs.step(next(actions)), count)


def limit(name: str) -> Callable[[], float]:
    env = make_gym(name)
    actions = itertools.cycle([env.action_space.sample() for _ in range(101)])
    env.reset()
    return partial(rate, lambda: any(env.step(next(actions))[2:4]) and env.reset(), usable_cores())


def speed() -> None:
    import envpool
    from stable_baselines3.common.vec_env import SubprocVecEnv

    for name, count, subproc_target, sync_target in CASES:
        contenders = {
            "Gymnasium Async": gymnasium.make_vec(name, count, "async"),
            "SB3 SubprocVecEnv": SubprocVecEnv([partial(gymnasium.make, name)] * count, "fork"),
            "Gymnasium Sync": gymnasium.make_vec(name, count, "sync"),
            "Lean Gymnasium Sync (our env, no checkers)": gymnasium.vector.SyncVectorEnv(
                [partial(make_gym, name)] * count
            ),
            "EnvPool (its own C++ envs)": envpool.make_gymnasium(name, num_envs=count),
            "Manyfold sync": make_vec(name, count, "sync"),
            "Manyfold subproc": make_vec(name, count, "subproc"),
            "Manyfold, 2 processes a core": make_vec(
                name, count, "subproc", num_processes=2 * usable_cores()
            ),
        }
        steppers = {label: stepper(envs, name, count) for label, envs in contenders.items()}
        samples = in_turns(steppers | {"Limit: one bare env x cores": limit(name)}, TURNS)
        show(f"{name} x{count}", samples, "steps a second")
        ours, peers = samples["Manyfold subproc"], best(samples, "Gymnasium Async", "SB3")
        compare("subproc over the faster process peer", ours, peers, subproc_target)
        compare("subproc over Gymnasium Sync", ours, samples["Gymnasium Sync"], 1)
        compare("sync over Gymnasium Sync", samples["Manyfold sync"], samples["Gymnasium Sync"], sync_target)
        compare("sync over lean Gymnasium Sync", samples["Manyfold sync"], best(samples, "Lean"))
        for envs in contenders.values():
            envs.close()


def env_memory(parent: psutil.Process) -> list[float]:
    children = [child for child in parent.children() if child.cmdline()[-1:] == ["manyfold-env"]]
    return [child.memory_full_info().pss / 2**20 for child in children]


def growth() -> None:
    steppers, memory = {}, {}
    for count in (32, 320):
        before = sum(env_memory(psutil.Process()))
        steppers[f"{count} envs"] = stepper(make_vec("CartPole-v1", count, "subproc"), "CartPole-v1", count)
        memory[count] = (sum(env_memory(psutil.Process())) - before) / count
    samples = in_turns(steppers, TURNS)
    show("CartPole-v1 on subproc", samples, "steps a second")
    compare("320 envs over 32", samples["320 envs"], samples["32 envs"], 1)
    print(f"  MiB (PSS) for each env: {memory[32]:.2f} with 32, {memory[320]:.2f} with 320")


def memory_under_training() -> None:
    headline = ("env=pendulum", "vec=subproc", "vec.num_envs=4", "total_steps=1e6", "compile=false")
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.Popen(
            command(folder, *headline), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        metrics = Path(folder, "metrics.jsonl")
        while run.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= 3):
            time.sleep(0.1)
        largest = max(env_memory(psutil.Process(run.pid)))
        run.terminate()
        run.wait()
    print(f"\nThe largest env process under train.py: {largest:.1f} MiB (PSS); target: at most 40")


if __name__ == "__main__":
    memory_under_training()
    growth()
    speed()
