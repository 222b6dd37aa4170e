"""Training time until Pendulum's evaluation return first reaches -200, beside Stable-Baselines3's PPO.

Ours runs eagerly. Start-up and evaluation are left out.
With each seed, all are scored on the same 20 episodes.
"""

import statistics
import time
from functools import partial

import gymnasium
import numpy as np

from benchmarks.common import seconds_to
from rl.core.seeding import Role, derived_seeds

SEEDS, EPISODES, SOLVED = range(5), 20, -200


def stable_baselines(seed: int) -> float:
    """RL Zoo's settings, gSDE included, on four subprocess envs; scored after every update."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    torch.set_num_threads(1)  # Its faster setting; see benchmarks.throughput.
    envs = SubprocVecEnv([partial(gymnasium.make, "Pendulum-v1")] * 4, "fork")
    zoo = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
    model, judges = (
        PPO("MlpPolicy", envs, seed=seed, **zoo),
        gymnasium.make_vec("Pendulum-v1", EPISODES, "sync"),
    )
    seconds, score = 0.0, -np.inf
    while score < SOLVED and model.num_timesteps < 200_000:
        began = time.perf_counter()
        model.learn(4096, reset_num_timesteps=False)
        seconds += time.perf_counter() - began
        observations, score = judges.reset(seed=derived_seeds(seed, Role.EVAL_ENV, range(EPISODES)))[0], 0.0
        for _ in range(200):
            observations, rewards, *_ = judges.step(model.predict(observations, deterministic=True)[0])
            score += rewards.mean()
    envs.close()
    return seconds if score >= SOLVED else np.inf


def manyfold(overrides: str, seed: int) -> float:
    scoring = f"seed={seed} eval.every=4000 eval.episodes={EPISODES} eval.num_envs={EPISODES} log.every=1"
    return seconds_to(SOLVED, "env=pendulum", "compile=false", *scoring.split(), *overrides.split())


def main() -> None:
    targets = {"vec=subproc vec.num_envs=4": 4, "vec=gpu device=cpu": 10}
    contenders = {"SB3": stable_baselines} | {
        overrides: partial(manyfold, overrides) for overrides in targets
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in SEEDS:
        for name, contender in contenders.items():
            seconds[name].append(contender(seed))
    for name, times in seconds.items():
        print(f"{name:30} median {statistics.median(times):5.1f} s; by seed", *(f"{t:.1f}" for t in times))
    for name, target in targets.items():
        ratio = statistics.median(seconds["SB3"]) / statistics.median(seconds[name])
        by_seed = [theirs / ours for theirs, ours in zip(seconds["SB3"], seconds[name], strict=True)]
        verdict = "met" if ratio >= target else "MISSED"
        spread = f"by seed {min(by_seed):.1f} to {max(by_seed):.1f}"
        print(f"{name}: {ratio:.1f}x ({spread}); target {target}x: {verdict}")


if __name__ == "__main__":
    main()
