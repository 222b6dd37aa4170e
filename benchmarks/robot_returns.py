"""Returns at equal steps beside rsl_rl, with the same simulator, networks, batches and updates.

    python -m benchmarks.robot_returns go1
    .venv-simulators/mjlab/bin/python -m benchmarks.robot_returns cartpole

Each side and seed leaves a file in `--results`, and is not run again while that file is there.
"""

import argparse
import copy
import gc
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rl
from benchmarks import robot_tasks, rsl_peer
from benchmarks.common import ROOT, command
from benchmarks.rsl_peer import Work
from rl.runs.checkpoints import Checkpoints

SCORING_SEED = 1000
Act = Callable[[Any], Tensor]  # From a batch of observations to the mean actions.
Trained = tuple[list[Act], dict[str, float]]  # The policy at each scoring, and facts about the run.


class Task(NamedTuple):
    make: Callable[[int, int], Any]
    ours: str
    work: Work
    rounds: int
    seeds: tuple[int, ...]
    episodes: int
    scorings: int  # Evenly spaced. The last is the one that counts.


TASKS = {
    "go1": Task(
        robot_tasks.PoolGo1,
        f"env=gym env.id={robot_tasks.GO1} vec=envpool vec.num_threads=1",
        # Each sub-env takes about 65 MB. The task clips rewards at 0, and with the usual deviation of 1,
        # 999 steps in 1,000 earn nothing: rsl_rl's return is then still 0 after two million steps.
        Work(128, "state", "privileged_state", deviation=0.15),
        rounds=320,
        seeds=(1, 2),
        episodes=64,
        scorings=4,
    ),
    # The networks and the rollout's length are those that mjlab ships for this task.
    "cartpole": Task(
        robot_tasks.mjlab_cartpole,
        f"env=mjlab env.task={robot_tasks.CARTPOLE} vec=gpu device=cpu",
        Work(256, "actor", "critic", rollout_steps=32, hidden=(64, 64), normalize=False),
        rounds=50,
        seeds=(1, 2, 3),
        episodes=256,
        scorings=1,
    ),
}


def train_rsl_rl(task: Task, seed: int) -> Trained:
    runner, policies = rsl_peer.runner(task.make(task.work.num_envs, seed), task.work, seed), []
    for scoring in range(task.scorings):
        runner.learn(task.rounds // task.scorings, init_at_random_ep_len=not scoring)
        with torch.no_grad():  # Its distribution holds a part of the last graph, which cannot be copied.
            runner.alg.actor.distribution.update(torch.zeros(runner.env.num_actions))
        policies.append(copy.deepcopy(runner.alg.actor).eval())
    steps = runner.alg.optimizer.state[next(runner.alg.actor.parameters())]["step"]
    return policies, {
        "env_steps": task.rounds * task.work.round_steps,
        "updates": int(steps),
        "actor_parameters": sum(p.numel() for p in runner.alg.actor.parameters()),
        "learning_rate": runner.alg.learning_rate,
        "deviation": runner.alg.actor.output_std.mean().item(),
    }


def train_manyfold(task: Task, seed: int) -> Trained:
    """EnvPool spends a row on each reset, so a round may hold fewer steps. We never get more steps in all."""
    steps = task.rounds * task.work.round_steps
    overrides = [*task.ours.split(), *task.work.overrides(), f"seed={seed}", "log.every=1"]
    overrides += [f"total_steps={steps - task.work.round_steps + 1}", "eval.episodes=0"]
    overrides += [f"checkpoint.every={steps // task.scorings}", f"checkpoint.keep={task.scorings}"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command(folder, *overrides), check=True, stdout=subprocess.DEVNULL)
        policies = [rl.load_policy(folder, step) for step in Checkpoints(Path(folder)).steps()[::-1]]
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        rows = [row for row in rows if "learn/updates" in row]
    return [_batched(policy, task.work.actor_key) for policy in policies], {
        "env_steps": policies[-1].env_steps,
        "updates": int(sum(row["learn/updates"] for row in rows)),
        "actor_parameters": sum(p.numel() for p in policies[-1].module.parameters()),
        "learning_rate": rows[-1]["learn/learning_rate"],
        "deviation": policies[-1].module.head.log_stds.exp().mean().item(),
    }


def _batched(policy: Any, key: str) -> Act:
    ((field, dtype),) = policy.spec.observation_dtypes.items()

    def act(observations: Any) -> Tensor:
        step = {field: torch.from_numpy(observations[key].numpy().astype(dtype))[:, None]}
        return policy.module.advance(step, {}, None)[1][:, 0].float()

    return act


@torch.no_grad()
def score(task: Task, act: Act) -> float:
    """The mean return of each sub-env's first episode, on a new simulator with a seed of its own."""
    gc.collect()  # Frees the last simulator.
    env = task.make(task.episodes, SCORING_SEED)
    observations, returns = env.get_observations(), torch.zeros(task.episodes)
    running = torch.ones(task.episodes, dtype=torch.bool)
    while running.any():
        observations, rewards, ended, _ = env.step(act(observations))
        returns += rewards * running
        running &= ended == 0
    return returns.mean().item()


SIDES = {"rsl_rl": train_rsl_rl, "manyfold": train_manyfold}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--steps", type=int, help="Env steps of each run.")
    parser.add_argument("--results", type=Path, default=ROOT / "runs/robot_returns")
    given = parser.parse_args()
    task = TASKS[given.task]
    if given.steps is not None:
        if given.steps <= 0 or given.steps % (unit := task.work.round_steps * task.scorings):
            parser.error(f"--steps must be a positive multiple of {unit}.")
        task = task._replace(rounds=given.steps // task.work.round_steps)
    torch.set_num_threads(1)
    given.results.mkdir(parents=True, exist_ok=True)
    finals: dict[str, list[float]] = {side: [] for side in given.sides}
    for seed in given.seeds or task.seeds:
        for side in given.sides:
            file = given.results / f"{given.task}-{task.rounds * task.work.round_steps}-{side}-{seed}.json"
            if not file.exists():
                began = time.perf_counter()
                policies, facts = SIDES[side](task, seed)
                facts["seconds"] = round(time.perf_counter() - began)
                file.write_text(json.dumps({"returns": [score(task, act) for act in policies], **facts}))
            finals[side].append(json.loads(file.read_text())["returns"][-1])
            print(f"{side}, seed {seed}: {file.read_text()}", flush=True)
    means = {side: statistics.mean(returns) for side, returns in finals.items()}
    print("Mean final returns:", ", ".join(f"{side} {mean:.2f}" for side, mean in means.items()))
    if len(means) == len(SIDES):
        print("Target, at least theirs:", "met" if means["manyfold"] >= means["rsl_rl"] else "MISSED")


if __name__ == "__main__":
    main()
