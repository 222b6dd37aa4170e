"""Stepping envs as training does, to tensors: beside release 0.1, and `vec=envpool` beside EnvPool itself."""

import itertools
import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, compare, in_turns, rate, release, show

CASES = [("Pendulum-v1", 4), ("CartPole-v1", 32), ("HalfCheetah-v5", 8)]
POOLS = [*CASES, ("CartPole-v1", 1024), ("Pong-v5", 8)]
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


def serve(root: Path, backend: str, name: str, count: int, pipe: Any) -> None:
    sys.path.insert(0, str(root))
    import torch

    from rl.envs.gym import make_gym
    from rl.vec.host import HostEnvs

    envs = HostEnvs(partial(make_gym, name), torch.device("cpu"), backend, count)
    turn = stepper(envs)
    while pipe.recv():
        pipe.send(turn())
    envs.close()


def beside_the_release(old: Path) -> None:
    context = multiprocessing.get_context("spawn")
    for (name, count), backend in itertools.product(CASES, ("sync", "subproc")):
        pipes = {}
        for label, root in (("Release 0.1", old), ("Now", ROOT)):
            pipes[label], other = context.Pipe()
            context.Process(target=serve, args=(root, backend, name, count, other)).start()
            other.close()
        turns = {label: lambda pipe=pipe: pipe.send(True) or pipe.recv() for label, pipe in pipes.items()}
        samples = in_turns(turns, TURNS)
        for pipe in pipes.values():
            pipe.send(False)
        for process in multiprocessing.active_children():
            process.join()
        show(f"{name} x{count}, vec={backend}", samples, "steps a second")
        compare("over release 0.1", samples["Now"], samples["Release 0.1"], 1)


def beside_envpool() -> None:
    import envpool
    import torch

    from rl.vec.envpool import EnvPoolEnvs, make_pool

    for name, count in POOLS:
        pool = envpool.make_gymnasium(name, num_envs=count)
        actions = itertools.cycle(_actions(pool.action_space, count))
        pool.reset()
        own = partial(rate, lambda pool=pool, actions=actions: pool.step(next(actions)), count, 0.1)
        ours = stepper(EnvPoolEnvs(partial(make_pool, name, {}), torch.device("cpu"), count))
        samples = in_turns({"EnvPool": own, "vec=envpool": ours}, TURNS)
        show(f"{name} x{count}", samples, "steps a second")
        compare("vec=envpool over EnvPool", samples["vec=envpool"], samples["EnvPool"], 0.9)


if __name__ == "__main__":
    if sys.argv[1:] != ["envpool"]:
        with release() as folder:
            beside_the_release(folder)
    if sys.argv[1:] != ["release"]:
        beside_envpool()
