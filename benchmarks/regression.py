"""Compiled training beside another commit's: python -m benchmarks.regression COMMIT [TASK ...]

Both take turns on one pinned core. The first turn, which compiles, is left out.
"""

import os
import sys
from functools import partial

from benchmarks import fastest
from benchmarks.common import ROOT, checkout, compare, show
from benchmarks.turns import manyfold, trained_in_turns

TURNS = 31
EXAMPLES = f"--config-dir {ROOT / 'examples'}"
# The overrides, and the env steps of a turn.
TASKS = {name: (task.ours, task.turn_steps // 2) for name, task in fastest.TASKS.items()} | {
    "headline": ("env=pendulum vec.num_envs=4", 8000),
    "dqn": (fastest.TASKS["dqn-per"].ours.replace("=per", "=uniform"), 2000),
    "td3": ("env=pendulum agent=td3 agent.learning_starts=100", 100),
    "mappo": ("env=mpe agent=mappo vec=gpu device=cpu vec.num_envs=64 agent.minibatch_size=400", 6400),
    "residual-sac": (f"env=pendulum agent=sac agent.learning_starts=50 critic_net=residual {EXAMPLES}", 60),
    "auxiliary-ppo": (f"env=cartpole agent._target_=auxiliary_ppo.AuxiliaryPPO {EXAMPLES}", 4000),
}


def main(commit: str, *names: str) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with checkout(commit) as folder:
        for name in names or TASKS:
            overrides, steps = TASKS[name]
            train = partial(manyfold, f"compile=true {overrides}")
            makers = {commit: partial(train, root=folder), "this checkout": train}
            samples, _ = trained_in_turns(makers, steps, TURNS)
            show(name, samples, "steps a second")
            compare(f"over {commit}", samples["this checkout"], samples[commit], 0.97)


if __name__ == "__main__":
    main(*sys.argv[1:])
