"""Batched envs whose every number is known in advance. No real simulator runs in the default tests."""

import os
import time
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from rl.compile.tracing import tracing
from rl.envs.batched import TorchEnv, TorchSimulator

NUMBER = spaces.Box(-np.inf, np.inf, (1,))


def batched(name, **keys):
    """Overrides for one of these envs. Writes its file into the current folder."""
    Path("env").mkdir(exist_ok=True)
    Path(f"env/{name}.yaml").write_text(f"_target_: {__name__}.{name}")
    return "--config-dir=.", f"env={name}", "vec=gpu", *(f"+env.{key}={value}" for key, value in keys.items())


class Clock(TorchSimulator):
    """Sub-envs 0, 4, ... terminate at time 2, and the others time out at `limit`. Every tensor is reused.

    The reward is the time, and the critic's entry is 10 * time. Sub-envs 1, 5, ... succeed only at time 1,
    and 2, 6, ... only at time 3. `final_obs` comes only when an episode ends, with NaN for the others.
    """

    observation_space = spaces.Dict({"actor": NUMBER, "critic": NUMBER})
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, device, limit=3, discrete=False):
        self.kind, self.limit = torch.arange(num_envs, device=device) % 4, limit
        self.time, self.cost, self.mean = (torch.zeros(n, device=device) for n in (num_envs, num_envs, ()))
        self.seen, self.last = (
            {key: torch.zeros(num_envs, 1, device=device) for key in ("actor", "critic")} for _ in range(2)
        )
        if discrete:
            self.action_space = spaces.Discrete(2)

    def show(self, into, times):
        into["actor"].copy_(times[:, None])
        into["critic"].copy_(10 * times[:, None])
        return into

    def reset(self, seed):
        return self.show(self.seen, self.time.zero_())

    def step(self, actions):
        actions.zero_()
        now = self.time.add_(1).clone()
        terminated, truncated = (self.kind == 0) & (now == 2), now == self.limit
        ended = terminated | truncated
        extras = {
            "cost": self.cost.copy_(now + 10 * self.kind),
            "success": ((self.kind == 1) & (now == 1)) | ((self.kind == 2) & (now == 3)),
            "log": {"clock/latest": self.mean.copy_(now.max())},
            "engine": self,
        }
        if ended.is_meta or ended.any():
            extras["final_obs"] = self.show(self.last, now.masked_fill(~ended, torch.nan))
            extras["log"] |= {"ends": 1 if ended.is_meta else int(ended.sum()), "unknown": float("nan")}
        return self.show(self.seen, self.time.masked_fill_(ended, 0)), now, terminated, truncated, extras

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time.copy_(state["time"])


class Unread(Clock):
    """Reads no tensor's value, and fails if it is traced. With `bonus`, pays that at unshown time-outs."""

    def __init__(self, num_envs, device, bonus=0.0):
        super().__init__(num_envs, device)
        self.bonus = bonus

    def step(self, actions):
        assert not tracing.get()
        now = self.time + 1
        late = now == self.limit
        extras = {"cost": now + 10, "success": late, "log": {"latest": now.max()}}
        extras |= {} if self.bonus else {"final_obs": self.show(self.last, now)}
        seen = self.show(self.seen, self.time.copy_(now.masked_fill(late, 0)))
        return seen, now + self.bonus * late, now < 0, late, extras


class OnlyOne(Clock):
    """Like Isaac Lab: a process holds one, even after `close`. Each build leaves a line in builds.txt."""

    is_built = False

    def __init__(self, num_envs, device, limit=3, pause=0.0):
        if OnlyOne.is_built:
            raise RuntimeError("Simulation context already exists")
        OnlyOne.is_built = True
        with Path("builds.txt").open("a") as file:
            print(os.getpid(), num_envs, file=file)
        super().__init__(num_envs, device, limit)
        self.bias, self.pause = torch.rand(()), pause

    def step(self, actions):
        time.sleep(self.pause)  # As if it compiled its kernels.
        self.pause, effort = 0.0, actions[:, 0] * self.bias * torch.rand(len(actions))
        observations, rewards, *rest = super().step(actions)
        return observations, rewards + 1e-3 * effort, *rest


class ClockRules(TorchEnv):
    """Every sub-env's episodes are like those of `Clock`'s sub-env 1. With `agents`, only the first wins."""

    observation_space, action_space, max_episode_steps = NUMBER, spaces.Box(-1, 1, (1,)), 3

    def __init__(self, agents=()):
        self.agents = tuple(agents)

    def start(self, uniforms):
        return {"time": uniforms.new_zeros(len(uniforms))}

    def advance(self, state, actions, uniforms):
        now = state["time"] + 1
        success = torch.stack([now == 1, now < 0], 1) if self.agents else now == 1
        rewards = torch.stack([now, now], 1) if self.agents else now
        return {"time": now}, rewards, now < 0, {"cost": now + 10, "success": success}

    def observe(self, state):
        return state["time"].view(-1, 1, 1).repeat(1, 2, 1) if self.agents else state["time"][:, None]


def clock_team():
    from rl.envs.unbatched import Unbatched

    return Unbatched(ClockRules(("a", "b")))
