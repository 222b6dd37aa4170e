"""RLtools or Rejax on Pendulum, in their own environment: `python -m benchmarks.peer_process NAME SETTINGS`.

For each number of steps on its input it trains on, and answers with the env steps a second.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Trainer = tuple[Callable[[int], None], int]  # What does that many rounds, and a round's env steps.


def rltools_trainer(algorithm: str, settings: dict[str, Any]) -> Trainer:
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"
    import gymnasium
    import rltools

    def pendulum() -> Any:
        """With no wrapper to slow it. RLtools keeps the time limit itself, and insists on these bounds."""
        env = gymnasium.make("Pendulum-v1").unwrapped
        env.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        return env

    name, limited = (
        "_".join(map(str, settings.values())),
        lambda: gymnasium.wrappers.TimeLimit(pendulum(), 200),
    )
    module = getattr(rltools, algorithm)(limited, enable_evaluation=False, interface_name=name, **settings)
    module.set_environment_factory(pendulum)
    state = module.State(0)

    def train(rounds: int) -> None:
        for _ in range(rounds):
            assert not state.step(), "RLtools has reached its STEP_LIMIT."

    return train, settings.get("N_ENVIRONMENTS", 1) * settings.get("ON_POLICY_RUNNER_STEPS_PER_ENV", 1)


def rejax_trainer(algorithm: str, settings: dict[str, Any]) -> Trainer:
    import jax
    import rejax

    seeds = settings.pop("seeds", 1)
    agent = getattr(rejax, algorithm).create(env="Pendulum-v1", **settings)
    start, iterate, key = agent.init_state, agent.train_iteration, jax.random.PRNGKey(0)
    if seeds > 1:
        start, iterate, key = jax.vmap(start), jax.vmap(iterate), jax.random.split(key, seeds)
    state = start(key)
    loop = jax.jit(lambda state, n: jax.lax.fori_loop(0, n, lambda _, s: iterate(s), state))

    def train(rounds: int) -> None:
        nonlocal state
        state = jax.block_until_ready(loop(state, rounds))

    train(1)  # The state's types settle after one round, which makes JAX compile again.
    return train, seeds * agent.num_envs * getattr(agent, "num_steps", 1)


def main(name: str, settings: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # RLtools prints from C++.
    library, algorithm = name.split(".")
    train, size = {"rltools": rltools_trainer, "rejax": rejax_trainer}[library](
        algorithm, json.loads(settings)
    )
    for line in sys.stdin:
        rounds, began = max(int(line) // size, 1), time.perf_counter()
        train(rounds)
        print(rounds * size / (time.perf_counter() - began), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
