"""The final scores of the shipped presets, on seeds that played no part in tuning them.

Arguments pick the cases that contain them: python -m benchmarks.scores cartpole
"""

import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import command, finish, results


class Case(NamedTuple):
    overrides: str
    median: float = -math.inf  # The least that passes,
    worst: float = -math.inf  # and the least for any one seed.
    seeds: range = range(3)
    metric: str = "eval/return"


DQNS = ("dqn", "double_dqn", "dueling_dqn", "d3qn")
ONE, LATER = range(1), range(3, 6)
# The least that counts as learned. CartPole's and Acrobot's are Gymnasium's thresholds.
LEARNED = {"pendulum": -200, "cartpole": 475, "acrobot": -100, "mountain_car": -150}
LEARNED |= {"mountain_car_continuous": 90}


def _classic(env: str, overrides: str, first: int = 20) -> Case:
    """Twenty seeds. A preset that was retuned after some had failed starts at later ones."""
    return Case(f"env={env} {overrides}", worst=LEARNED[env], seeds=range(first, first + 20))


CLASSIC = [
    _classic("pendulum", "vec=subproc vec.num_envs=4", 0),
    *(_classic(env, "vec=gpu", 40 if env in ("pendulum", "acrobot") else 20) for env in LEARNED),
    *(_classic("pendulum", f"agent={a}", 40) for a in ("a2c", "flashsac")),
    *(_classic("pendulum", f"agent={a}") for a in ("sac", "td3", "ddpg", "tqc", "crossq", "droq", "td7")),
    _classic("pendulum", "agent=flashsac vec=gpu"),
    *(_classic("cartpole", f"agent={a}") for a in ("ppo", "a2c", "pqn")),
    *(_classic("cartpole", f"agent={a}", 60) for a in (*DQNS, "sac")),
    *(_classic("acrobot", f"agent={a}") for a in ("qrdqn", "rainbow")),
    *(
        Case(f"experiment={e}_dqn", worst=LEARNED[e], seeds=range(20, 40))
        for e in ("acrobot", "mountain_car")
    ),
]
VARIANTS = [
    Case("experiment=acrobot_ppo", worst=-80, seeds=range(13, 23)),
    Case("experiment=lunar_lander_ppo", worst=200, seeds=range(3, 8)),
    *(Case(f"env=pendulum agent={a} buffer=per", -170) for a in ("sac", "td3", "ddpg")),
    Case("env=pendulum agent=sac buffer=per num_workers=2 vec=subproc vec.num_envs=4", -170),
    Case("env=cartpole agent=d3qn buffer=per", 475),
    Case("env=pendulum agent=sac precision=bf16", -170),
    Case("env=half_cheetah precision=bf16", 5819),
]
RECENT = [
    Case("env=lunar_lander agent=sac", 200),
    Case("env=minatar agent=pqn", 28, seeds=LATER),
    Case("env=half_cheetah agent=sac total_steps=100000", 5400, seeds=range(1, 4)),
    Case("env=half_cheetah agent=td7", 8000),
    Case("env=half_cheetah agent=flashsac", 9000, seeds=range(4, 6)),
]
MEMORY_AND_GOALS = [
    Case("env=cartpole_no_velocity", 400),
    Case("env=cartpole_no_velocity agent.memory=0 net.hidden=[64,64]"),
    Case("env=cartpole_no_velocity agent=dqn", 400),
    Case("env=cartpole_no_velocity agent=dqn agent.memory=0 net.hidden=[64,64]"),
    *(
        Case(f"env=pendulum_no_velocity memory_net={kind}", worst=-220, seeds=LATER)
        for kind in ("gru", "lstm", "transformer memory_net.window=4")
    ),
    Case("env=pendulum_no_velocity agent=sac", -220, seeds=range(6, 9)),
    Case("env=cue memory_net=transformer", worst=0.99),
    Case("env=bit_flipping agent=dqn buffer=her", 0.9, metric="eval/success_rate"),
    Case("env=bit_flipping agent=dqn buffer=uniform", metric="eval/success_rate"),
    Case("env=point_maze agent=sac buffer=her", 0.9, metric="eval/success_rate"),
]
TEAMS = [
    Case("env=two_step agent=qmix", 8),
    Case("env=two_step agent=vdn", 7),
    Case("env=mpe agent=mappo vec=gpu", -12, seeds=ONE),
    Case("env=mpe agent=ippo vec=gpu", seeds=ONE),
    Case("env=mpe agent=mappo vec=subproc", -18, seeds=ONE),
    Case("env=mpe agent=ippo", seeds=ONE),
    Case("env=mpe agent=qmix", worst=-14, seeds=range(9, 14)),
    Case("env=mpe agent=maddpg", -14),
    Case("env=lbf agent=qmix vec=gpu", 0.9, metric="eval/collective_return"),
    Case("env=harvest agent=ippo vec=gpu team_reward=1", 175, seeds=ONE),
    Case("env=harvest agent=ippo vec=gpu team_reward=0", seeds=ONE),
    Case("env=cleanup agent=ippo vec=gpu team_reward=1", 48, seeds=ONE),
    Case("env=cleanup agent=ippo vec=gpu team_reward=0", seeds=ONE),
    Case("env=highway env.num_agents=2 agent=ippo", 12.5, seeds=ONE),
    Case("env=smarts agent=ippo", 144, seeds=ONE),
]
SUITES = [
    Case("env=vizdoom vec=subproc", 50, seeds=range(4)),
    Case("env=highway", 18, seeds=ONE),
    Case("env=dmc agent=sac", 800),
    Case("env=minigrid", 0.9),
    Case("experiment=atari_ppo_breakout", 15, seeds=range(1, 2)),
    *(
        Case(f"env=cartpole vec=external vec.autoreset_mode={mode}", 450)
        for mode in ("next_step", "same_step", "disabled")
    ),
    Case("env=cartpole vec=envpool", 450),
]


def final_scores(case: Case, folder: str, launcher: str = "batched") -> list[tuple[float, int]]:
    """Each seed's score and env steps, from a sweep in `folder`."""
    sweep = f"hydra/launcher={launcher}", "hydra.sweep.subdir=${seed}"
    seeds = f"seed=range({case.seeds.start},{case.seeds.stop})"
    finish(command(folder, *case.overrides.split(), "eval.every=0", seeds, *sweep, "-m"))
    runs = (results(Path(folder, str(seed))) for seed in case.seeds)
    return [
        ([row[case.metric] for row in rows if case.metric in row][-1], summary["env_steps"])
        for summary, rows in runs
    ]


def passes(case: Case, folder: str) -> bool:
    """Prints the case's row."""
    scores, steps = zip(*final_scores(case, folder), strict=True)
    median = statistics.median(scores)
    misses = median < case.median or min(scores) < case.worst
    digits = 2 if abs(median) < 2 else 1 if abs(median) < 100 else 0
    by_seed = ", ".join(f"{score:,.{digits}f}" for score in scores)
    row = f"| `{case.overrides}` | {max(steps):,} | {median:,.{digits}f} | {by_seed} |"
    print(row + " MISSED" * misses, flush=True)
    return not misses


def main(wanted: list[str]) -> None:
    missed = False
    for case in CLASSIC + VARIANTS + RECENT + MEMORY_AND_GOALS + TEAMS + SUITES:
        if not wanted or any(text in case.overrides for text in wanted):
            with tempfile.TemporaryDirectory() as folder:
                missed |= not passes(case, folder)
    sys.exit(missed)


if __name__ == "__main__":
    main(sys.argv[1:])
