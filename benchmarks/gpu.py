"""The GPU targets. Compiling and capturing are left out of every figure."""

import statistics
import sys
from functools import partial

import torch

from benchmarks.common import compare, in_turns, seconds_to, show, train

ON_GPU = ("env=pendulum", "vec=gpu", "device=cuda", "checkpoint.every=0")
PPO = (
    "vec.num_envs=65536 agent.rollout_steps=16 agent.minibatch_size=131072 agent.epochs=2 net.hidden=[64,64]"
)
SAC = "agent=sac vec.num_envs=64 agent.replay_ratio=1 agent.batch_size=256 net.hidden=[256,256]"


def per_second(clock: str, overrides: str) -> float:
    """Env steps a second of that clock, over the second half of the run."""
    rows = [
        row
        for row in train(*ON_GPU, "eval.every=0", "log.every=1", *overrides.split())[1]
        if "time/env" in row
    ]
    middle, last = rows[len(rows) // 2], rows[-1]
    return (last["env_steps"] - middle["env_steps"]) / (last[clock] - middle[clock])


def main() -> None:
    print(torch.cuda.get_device_name())
    speeds = in_turns({"PPO": partial(per_second, "train_seconds", f"{PPO} total_steps=1e8")}, 3)
    show(f"{PPO}; target 20,000,000", speeds, "training steps a second")

    scoring = ("eval.every=4000", "eval.episodes=20", "log.every=1")
    times = [seconds_to(-200, *ON_GPU, *scoring, f"seed={seed}") for seed in range(5)]
    print(f"\nSeconds to -200: median {statistics.median(times):.2f}, by seed {times}; target: under 1")

    budget = f"{SAC} agent.learning_starts=256 total_steps=2500"
    modes = {
        mode: partial(per_second, "time/learning", f"{budget} compile={mode}")
        for mode in ("false", "cudagraphs")
    }
    updates = in_turns(modes, 3)
    show("SAC", updates, "updates a second")
    compare("captured over eager", updates["cudagraphs"], updates["false"], 5)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA GPU.")
        sys.exit()
    main()
