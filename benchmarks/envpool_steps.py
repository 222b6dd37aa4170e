"""`vec=envpool`, stepped as training does it, beside EnvPool's own `step`."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.common import compare, in_turns, rate, show

POOLS = [("Pendulum-v1", 4), ("CartPole-v1", 32), ("CartPole-v1", 1024)]
POOLS += [("HalfCheetah-v5", 8), ("Pong-v5", 8)]
TURNS = 31


def _actions(space: Any, count: int) -> list[Any]:
    from gymnasium.vector.utils import batch_space

    (batched := batch_space(space, count)).seed(0)
    return [batched.sample() for _ in range(101)]


def stepper(envs: Any) -> Callable[[], float]:
    import torch

    count = envs.spec.num_envs
    actions = itertools.cycle([torch.from_numpy(a)[:, None] for a in _actions(envs.spec.action_space, count)])
    envs.reset(list(range(count)))
    return partial(rate, lambda: envs.step(next(actions)), count, 0.1)


def main() -> None:
    import envpool
    import torch

    from rl.vec.envpool import EnvPoolEnvs
    from rl.vec.envpool.tasks import pool_task

    for name, count in POOLS:
        pool = envpool.make_gymnasium(name, num_envs=count)
        actions = itertools.cycle(_actions(pool.action_space, count))
        pool.reset()
        own = partial(rate, lambda pool=pool, actions=actions: pool.step(next(actions)), count, 0.1)
        ours = stepper(EnvPoolEnvs(pool_task(name, {}), torch.device("cpu"), count))
        samples = in_turns({"EnvPool": own, "vec=envpool": ours}, TURNS)
        show(f"{name} x{count}", samples, "steps a second")
        compare("vec=envpool over EnvPool", samples["vec=envpool"], samples["EnvPool"], 0.9)


if __name__ == "__main__":
    main()
