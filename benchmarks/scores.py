"""The final scores of the shipped presets, on seeds that played no part in tuning them.

Arguments pick the cases that contain them: python -m benchmarks.scores cartpole
"""

import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.common import train
from rl.system.resources import usable_cores


class Case(NamedTuple):
    overrides: str
    median: float = -math.inf  # The least that passes,
    worst: float = -math.inf  # and the least for any one seed.
    seeds: range = range(3)
    metric: str = "eval/return"


DQNS, BUFFERS = ("dqn", "double_dqn", "dueling_dqn", "d3qn"), ("uniform", "per")
ONE, LATER = range(1), range(3, 6)
CLASSIC = [
    Case("env=pendulum vec=subproc vec.num_envs=4", -180, worst=-200, seeds=range(20)),
    Case("experiment=acrobot_ppo", worst=-80, seeds=range(13, 23)),
    Case("experiment=lunar_lander_ppo", worst=200, seeds=range(3, 8)),
    Case("env=mountain_car vec=gpu", worst=-150, seeds=range(10)),
    *(Case(f"env=cartpole agent={a}", 475) for a in ("ppo", "a2c")),
    Case("env=pendulum agent=a2c", -200),
    *(Case(f"env=pendulum agent={a} buffer={b}", -170) for a in ("sac", "td3", "ddpg") for b in BUFFERS),
    Case("env=pendulum agent=sac buffer=per num_workers=2 vec=subproc vec.num_envs=4", -170),
    *(Case(f"env=cartpole agent={a} buffer={b}", 475) for a in DQNS for b in BUFFERS),
    Case("env=pendulum vec=gpu", -200, seeds=range(5)),
    *(Case(f"env={env} vec=gpu") for env in ("cartpole", "acrobot", "mountain_car_continuous")),
    Case("env=pendulum agent=sac precision=bf16", -170),
    Case("env=half_cheetah precision=bf16", 5819),
]
RECENT = [
    *(Case(f"env=pendulum agent={a}", -200) for a in ("crossq", "tqc", "td7")),
    Case("env=pendulum agent=droq", -170),
    *(Case(f"env=acrobot agent={a}", -80, seeds=LATER) for a in ("qrdqn", "rainbow")),
    Case("env=cartpole agent=pqn", 495),
    Case("env=cartpole agent=sac", 475),
    Case("env=lunar_lander agent=sac", 200),
    Case("env=minatar agent=pqn", 28, seeds=LATER),
    Case("env=half_cheetah agent=sac total_steps=100000", 5400, seeds=range(1, 4)),
    Case("env=half_cheetah agent=td7", 8000),
]
MEMORY_AND_GOALS = [
    Case("env=cartpole_no_velocity", 400),
    Case("env=cartpole_no_velocity agent.memory=0 net.hidden=[64,64]"),
    Case("env=cartpole_no_velocity agent=dqn", 400),
    Case("env=cartpole_no_velocity agent=dqn agent.memory=0 net.hidden=[64,64]"),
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
    Case("env=mpe agent=qmix", -14, seeds=range(1, 4)),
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


def final_score(case: Case, seed: int) -> tuple[float, int]:
    summary, rows = train(*case.overrides.split(), f"seed={seed}", "eval.every=0")
    return [row[case.metric] for row in rows if case.metric in row][-1], summary["env_steps"]


def main(wanted: list[str]) -> None:
    cases = CLASSIC + RECENT + MEMORY_AND_GOALS + TEAMS + SUITES
    cases = [case for case in cases if not wanted or any(text in case.overrides for text in wanted)]
    missed = False
    with ThreadPoolExecutor(usable_cores()) as pool:
        runs = [[pool.submit(final_score, case, seed) for seed in case.seeds] for case in cases]
        for case, futures in zip(cases, runs, strict=True):
            scores, steps = zip(*(future.result() for future in futures), strict=True)
            median = statistics.median(scores)
            misses = median < case.median or min(scores) < case.worst
            missed |= misses
            digits = 2 if abs(median) < 2 else 1 if abs(median) < 100 else 0
            by_seed = ", ".join(f"{score:,.{digits}f}" for score in scores)
            row = f"| `{case.overrides}` | {max(steps):,} | {median:,.{digits}f} | {by_seed} |"
            print(row + " MISSED" * misses, flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main(sys.argv[1:])
