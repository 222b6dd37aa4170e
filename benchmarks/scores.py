"""The final returns of the shipped presets, on seeds that played no part in tuning them.

Arguments pick the cases that contain them: python -m benchmarks.scores cartpole
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import train
from rl.system.resources import usable_cores

DQNS, BUFFERS = ("dqn", "double_dqn", "dueling_dqn", "d3qn"), ("uniform", "per")
# Overrides, the number of seeds, and the least median that passes.
CASES: list[tuple[str, int, float | None]] = [
    ("env=pendulum vec=subproc vec.num_envs=4", 5, -180),
    ("env=cartpole agent=ppo", 3, 475),
    ("env=cartpole agent=a2c", 3, 475),
    ("env=pendulum agent=a2c", 3, -200),
    *((f"env=pendulum agent={a} buffer={b}", 3, -170) for a in ("sac", "td3", "ddpg") for b in BUFFERS),
    ("env=pendulum agent=sac buffer=per num_workers=2 vec=subproc vec.num_envs=4", 3, -170),
    *((f"env=cartpole agent={a} buffer={b}", 3, 475) for a in DQNS for b in BUFFERS),
    *(
        (f"env=pendulum agent={a}", 3, least)
        for a, least in (("crossq", -200), ("tqc", -200), ("droq", -170), ("td7", None))
    ),
    *((f"env=acrobot agent={a}", 3, -80) for a in ("qrdqn", "rainbow")),
    ("env=cartpole agent=pqn", 3, 495),
    ("env=cartpole agent=sac", 3, 475),
    ("env=minatar agent=pqn", 3, 28),
    ("env=half_cheetah agent=sac total_steps=100000", 3, 5400),
    ("env=half_cheetah agent=crossq", 3, 8000),
    ("env=pendulum agent=sac precision=bf16", 3, -170),
    ("env=half_cheetah precision=bf16", 3, 5819),
    ("env=cartpole_no_velocity", 3, 400),
    ("env=cartpole_no_velocity agent.memory=0 net.hidden=[64,64]", 3, None),
    ("env=mpe agent=mappo vec=gpu", 1, -12),
    ("env=mpe agent=ippo vec=gpu", 1, None),
    ("env=mpe agent=mappo vec=subproc", 1, -18),
    ("env=mpe agent=ippo", 1, None),
    ("env=vizdoom vec=subproc", 4, 50),
    ("env=highway", 1, 18),
    ("env=harvest agent=ippo vec=gpu", 1, 0),
    ("env=dmc agent=sac", 3, 800),
    ("env=minigrid", 3, 0.9),
    *(
        (f"env=cartpole vec=external vec.autoreset_mode={m}", 3, 450)
        for m in ("next_step", "same_step", "disabled")
    ),
    ("env=cartpole vec=envpool", 3, 450),
    ("env=pendulum vec=gpu", 5, -200),
    *(
        (f"env={env} vec=gpu", 3, None)
        for env in ("cartpole", "acrobot", "mountain_car", "mountain_car_continuous")
    ),
]


def main(wanted: list[str]) -> None:
    cases = [case for case in CASES if not wanted or any(text in case[0] for text in wanted)]
    missed = False
    with ThreadPoolExecutor(usable_cores()) as pool:
        runs = [
            [pool.submit(train, *overrides.split(), f"seed={seed}", "eval.every=0") for seed in range(seeds)]
            for overrides, seeds, _ in cases
        ]
        for (overrides, _, target), futures in zip(cases, runs, strict=True):
            summaries = [future.result()[0] for future in futures]
            returns = [summary["eval_return"] for summary in summaries]
            median, steps = statistics.median(returns), max(summary["env_steps"] for summary in summaries)
            misses = target is not None and median < target
            missed |= misses
            digits = 2 if abs(median) < 2 else 0
            by_seed = ", ".join(f"{value:.{digits}f}" for value in returns)
            print(
                f"| `{overrides}` | {steps:,} | {median:.{digits}f} | {by_seed} |{' MISSED' * misses}",
                flush=True,
            )
    sys.exit(missed)


if __name__ == "__main__":
    main(sys.argv[1:])
