"""Compiled training beside RLtools (C++) and Rejax (JAX): the same networks, batches and number of updates.

Prioritized and hindsight replay have uniform replay as their peer.
All take turns on one pinned core. `python -m benchmarks.fastest [TASK ...] [KEY=VALUE ...]`
"""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import ROOT, compare, show
from benchmarks.turns import manyfold, trained_in_turns

TURNS = 11
PEERS = ROOT / ".venv-peers/bin/python"


class Task(NamedTuple):
    peer: str
    theirs: dict[str, Any]
    ours: str
    turn_steps: int
    targets: dict[str, float]  # By precision.


def _sac(width: int, batch: int, turn_steps: int, **targets: float) -> Task:
    theirs = {"ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width, "STEP_LIMIT": 100_000}
    theirs |= {"ACTOR_BATCH_SIZE": batch, "CRITIC_BATCH_SIZE": batch}
    ours = (
        f"env=gym env.id=Pendulum-v1 vec.num_envs=1 agent=sac net.hidden=[{width},{width}] "
        f"net.activation=relu agent.batch_size={batch} agent.learning_starts={batch} "
        "agent.learning_rate=1e-3 buffer.capacity=100_000"
    )
    return Task("rltools.SAC", theirs, ours, turn_steps, targets)


def ppo(envs: int, steps: int, minibatch: int, epochs: int, hidden: Sequence[int] = (64, 64)) -> str:
    return (
        f"agent=ppo vec.num_envs={envs} agent.rollout_steps={steps} agent.minibatch_size={minibatch} "
        f"agent.epochs={epochs} agent.normalize_observations=false agent.normalize_rewards=false "
        f"net.hidden=[{','.join(map(str, hidden))}] agent.entropy_coef=0.01 agent.learning_rate=3e-4 "
        "agent.learning_rate_schedule=constant"
    )


def _batched(envs: int, steps: int, minibatch: int, epochs: int, turn_steps: int, target: float) -> Task:
    theirs = {"num_envs": envs, "num_steps": steps, "num_epochs": epochs, "max_grad_norm": 0.5}
    theirs |= {"num_minibatches": envs * steps // minibatch}
    ours = f"env=pendulum vec=gpu device=cpu net.activation=tanh {ppo(envs, steps, minibatch, epochs)}"
    return Task(
        "rejax.PPO", theirs | {"agent_kwargs": {"activation": "tanh"}}, ours, turn_steps, {"fp32": target}
    )


_DQN = "vec.num_envs=4 net.hidden=[128,128] agent.rollout_steps=64 agent.replay_ratio=0.25 agent.n_step=5"
TASKS = {
    "sac-64": _sac(64, 100, 1000, fp32=1.0),
    "sac-256": _sac(256, 256, 150, fp32=1.4),
    "ppo-gymnasium": Task(
        "rltools.PPO",
        {"N_ENVIRONMENTS": 4, "ON_POLICY_RUNNER_STEPS_PER_ENV": 200, "BATCH_SIZE": 200, "N_EPOCHS": 8}
        | {"TOTAL_STEP_LIMIT": 10_000_000},
        f"env=gym env.id=Pendulum-v1 net.activation=relu {ppo(4, 200, 200, 8)}",
        12_000,
        {"fp32": 1.0},
    ),
    "ppo-4-batched": _batched(4, 200, 200, 8, 24_000, 1.0),
    "ppo-1024-batched": _batched(1024, 8, 512, 3, 81_920, 1.3),
    "dqn-per": Task("uniform", {}, f"env=cartpole agent=dqn {_DQN} buffer=per", 8000, {"fp32": 0.75}),
    "dqn-her": Task("uniform", {}, "env=bit_flipping agent=dqn buffer=her", 4000, {"fp32": 0.75}),
}


def peer(name: str, settings: dict[str, Any], pipe: Any, python: Path = PEERS) -> None:
    if not python.exists():
        sys.exit("The peers are not installed. Run `make bench-setup`.")
    command = [python, "-m", "benchmarks.peer_process", name, json.dumps(settings)]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdin and child.stdout
        while steps := pipe.recv():
            print(steps, file=child.stdin, flush=True)
            pipe.send(float(child.stdout.readline() or sys.exit(f"{name} has failed. Its error is above.")))


def main(arguments: list[str]) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    overrides = " ".join(argument for argument in arguments if "=" in argument)
    for name in [argument for argument in arguments if "=" not in argument] or TASKS:
        task = TASKS[name]
        makers: dict[str, Any] = {task.peer: partial(peer, task.peer, task.theirs)}
        if task.peer == "uniform":
            others = re.sub(r"buffer=\w+", "buffer=uniform", task.ours)
            makers[task.peer] = partial(manyfold, f"{others} compile=true {overrides}")
        for precision in task.targets:
            makers[precision] = partial(
                manyfold, f"{task.ours} compile=true precision={precision} {overrides}"
            )
        samples, first = trained_in_turns(makers, task.turn_steps, TURNS)
        show(name, samples, "steps a second")
        for precision, target in task.targets.items():
            compare(f"{precision} over {task.peer}", samples[precision], samples[task.peer], target)
        extra = first["fp32"] - 2 * task.turn_steps / statistics.median(samples["fp32"])
        print(f"  about {extra:.0f} s of compiling")


if __name__ == "__main__":
    main(sys.argv[1:])
