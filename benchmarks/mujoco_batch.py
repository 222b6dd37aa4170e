"""`vec=mujoco` beside `vec=sync` and `vec=subproc`, stepped as training steps them."""

from functools import partial

import torch

from benchmarks.common import best, compare, in_turns, rate, show
from rl.envs.gym import make_gym
from rl.vec.host import HostEnvs
from rl.vec.mujoco import TASKS, Locomotion, MujocoEnvs

COUNT, CPU = 16, torch.device("cpu")


def main() -> None:
    for id in TASKS:
        every = {name: HostEnvs(partial(make_gym, id), CPU, name, COUNT) for name in ("sync", "subproc")}
        contenders = {}
        for name, envs in (every | {"mujoco": MujocoEnvs(partial(Locomotion, id), CPU, COUNT)}).items():
            envs.reset(list(range(COUNT)))
            actions = torch.rand(COUNT, 1, *envs.spec.action_space.shape) - 0.5
            contenders[name] = partial(rate, partial(envs.step, actions), COUNT)
        samples = in_turns(contenders, 11)
        show(id, samples, "steps a second")
        compare("over the faster of the others", samples["mujoco"], best(samples, "sync", "subproc"), 1)
        for envs in every.values():
            envs.close()


if __name__ == "__main__":
    main()
