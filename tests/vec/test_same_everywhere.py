"""One scripted env gives the same transitions on every backend, however carelessly it treats its arrays."""

import contextlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from omegaconf import OmegaConf

from rl.compile.accelerator import Accelerator
from rl.core.errors import ConfigError, TrainingError
from rl.core.rows import FINAL, real_steps, stacked, valid_or_timed_out
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.envs.gym import make_gym
from rl.vec import make_vec
from rl.vec.device import make_device_envs
from rl.vec.external import ExternalEnvs
from rl.vec.host import HostEnvs
from tests.commands import ROOT, SMALL, refusal, slow, train
from tests.rollouts import CPU

SEEN, PUSH, LIMIT = spaces.Box(0, 9, (1,)), spaces.Box(-9, 9, (1,)), 3
# Sub-env 0 runs out of time, 1 falls on the last allowed step, and 2 before it.
PUSHES = torch.tensor([1.0, 2.0, 4.0]).view(3, 1, 1)
# Observation, action, reward, terminated, truncated, next observation.
TIME_OUT = (2, 1, 3, False, True, 3)
WANTED = {
    *((0, 1, 1, False, False, 1), (1, 1, 2, False, False, 2), TIME_OUT),
    *((0, 2, 2, False, False, 2), (2, 2, 4, False, False, 4), (4, 2, 6, True, True, None)),
    *((0, 4, 4, False, False, 4), (4, 4, 8, True, False, None)),
}


class Walk(gymnasium.Env):
    """It is paid its position, and falls at 6. It has one array and one info, and wipes the action."""

    observation_space, action_space = SEEN, PUSH

    def __init__(self):
        self.place, self.info = np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:] = self.steps = self.info["cost"] = 0
        return self.place, self.info

    def step(self, action):
        self.place += action
        self.steps, action[:] = self.steps + 1, 0
        self.info["cost"] = 0.5 if self.place[0] >= 6 else 1
        return self.place, float(self.place[0]), bool(self.place[0] >= 6), self.steps == LIMIT, self.info


class WalkRules(TorchEnv):
    observation_space, action_space, max_episode_steps = SEEN, PUSH, LIMIT

    def __init__(self):
        self.seen = torch.zeros(3, 1)

    def start(self, uniforms):
        return {"place": torch.zeros(len(uniforms), 1)}

    def advance(self, state, actions, uniforms):
        state["place"] += actions
        actions.zero_()
        return state, state["place"][:, 0], (state["place"][:, 0] >= 6).int()

    def observe(self, state):
        return self.seen.copy_(state["place"])


class WalkSimulator(TorchSimulator):
    observation_space, action_space = SEEN, PUSH

    def __init__(self, num_envs, device):
        self.place, self.steps, self.paid = (
            torch.zeros(num_envs, 1),
            torch.zeros(num_envs),
            torch.zeros(num_envs),
        )
        self.pays_at_the_end = False

    def reset(self, seed):
        self.steps.zero_()
        return self.place.zero_()

    def step(self, actions):
        self.place += actions
        self.steps += 1
        actions.zero_()
        fell, late = self.paid.copy_(self.place[:, 0]) >= 6, self.steps == LIMIT
        self.place[fell | late], self.steps[fell | late] = 0, 0
        return self.place, (late & ~fell) * 1.0 if self.pays_at_the_end else self.paid, fell, late


def host(backend, **keys):
    return partial(HostEnvs, Walk, CPU, backend, 3, **keys)


def outside(kind, mode, **keys):
    return partial(
        ExternalEnvs, lambda num_envs: kind([Walk] * num_envs, autoreset_mode=mode, **keys), CPU, 3
    )


def played(envs, steps=9):
    with contextlib.closing(envs):
        envs.outcome_keys, outcomes = ["cost"], set()
        every, actions = [envs.reset([0, 1, 2])], []
        for _ in range(steps):
            actions.append(PUSHES.clone())
            every.append(envs.step(actions[-1]))
            outcomes |= {(index, outcome["cost"]) for index, outcome in envs.outcomes.items()}
    return stacked(every) | {"actions": torch.stack(actions)}, outcomes


def transitions(rows):
    after = rows["observation"][1:]
    if FINAL in rows:
        after = torch.where(rows[FINAL][1:, ..., None], rows[f"{FINAL}.observation"][1:], after)
    marks = (rows[name][1:] for name in ("rewards", "terminated", "truncated"))
    columns = rows["observation"][:-1], rows["actions"], *marks, after
    found = zip(*(column[valid_or_timed_out(rows)].flatten().tolist() for column in columns), strict=True)
    return {(*step, None if step[3] else last) for *step, last in found}


@pytest.mark.parametrize(
    "make",
    [
        *(host("sync"), host("thread"), slow(host("subproc", num_processes=2))),
        *(outside(SyncVectorEnv, mode, copy=False) for mode in ("NextStep", "SameStep", "Disabled")),
        outside(AsyncVectorEnv, "SameStep"),
        *(slow(outside(AsyncVectorEnv, mode, copy=False)) for mode in ("NextStep", "Disabled")),
        slow(outside(AsyncVectorEnv, "SameStep", context="spawn", shared_memory=False)),
        partial(ExternalEnvs, partial(make_vec, Walk, autoreset_mode="SameStep"), CPU, 3),
    ],
)
def test_gymnasium_envs(make):
    rows, outcomes = played(make())
    assert transitions(rows) == WANTED
    assert outcomes == {(0, 1), (1, 0.5), (2, 0.5)}


@pytest.mark.parametrize("compiles", [False, slow(True)])
def test_batched_rules(compiles):
    envs = make_device_envs(WalkRules, CPU, 3)
    envs.accelerate(Accelerator(compiles))
    assert transitions(played(envs)[0]) == WANTED


def test_a_simulator_lacks_only_the_time_outs_last_observation():
    envs = make_device_envs(WalkSimulator, CPU, 3)
    rows = played(envs, 60)[0]
    assert transitions(rows) == WANTED - {TIME_OUT}
    assert rows["rewards"][1:][real_steps(rows)].sum() == 20 * 6 + 20 * 12 + 30 * 12
    envs.check(rows)


def test_a_reward_that_only_masked_time_outs_pay_stops_the_run():
    class Forgets(SyncVectorEnv):
        def step(self, actions):
            observations, _, terminated, truncated, infos = super().step(actions)
            del infos["cost"]
            infos.pop("final_obs", None)
            return observations, 1.0 * (truncated & ~terminated), terminated, truncated, infos

    simulator = make_device_envs(WalkSimulator, CPU, 3)
    simulator._env.pays_at_the_end = True
    for envs in (simulator, outside(Forgets, "SameStep")()):
        rows = played(envs, 15)[0]
        envs.check(rows)  # Five such rewards may be chance.
        with pytest.raises(TrainingError, match="pays rewards at its time-outs, such as 1,"):
            envs.check(rows)


def test_a_simulator_is_not_offered_stagger():
    Path("env").mkdir()
    Path("env/walk.yaml").write_text(f"_target_: {__name__}.WalkSimulator")
    overrides = "--config-dir=.", *SMALL["ppo"], "env=walk", "vec=gpu", "total_steps=64"
    assert "keeps its own clocks" in refusal(train, "asked", *overrides, "vec.stagger=true")
    train("run", *overrides, "eval.episodes=0")
    assert OmegaConf.load("run/config.yaml").vec.stagger is False


class Mortal(Walk):
    stride = 1

    def lengthen(self, by):
        self.stride += by + self.steps * 0  # It needs an episode.

    def step(self, action):
        if action[0] < 0:
            sys.exit(1)
        return super().step(action * self.stride)


@pytest.mark.slow
def test_a_replaced_child_gets_the_calls_again_once_each():
    with contextlib.closing(HostEnvs(Mortal, CPU, "subproc", 1, max_restarts=2)) as envs:
        envs.reset([0])
        for stride in (3, 5):
            envs.call("lengthen", 2)
            steps = [envs.step(torch.full((1, 1, 1), push)) for push in (-1.0, 1.0, 1.0)]
            assert steps[-1]["observation"].item() == stride


_CHEETAH = """
import rl.vec
with rl.vec.make_vec("HalfCheetah-v5", backend="{}") as envs:
    envs.reset()
"""
_UNSTABLE = """
import torch
from rl.vec.envpool import EnvPoolEnvs
from rl.vec.envpool.tasks import pool_task
envs = EnvPoolEnvs(pool_task("Hopper-v5", {"reset_noise_scale": 1e12}), torch.device("cpu"), 1)
envs.reset([0])
envs.step(torch.zeros(1, 1, 3))
"""
_RUN = ROOT / "train.py", "logger=none", "total_steps=8", "agent.rollout_steps=8", "agent.minibatch_size=8"
_RUN += "eval.episodes=1", "eval.max_steps=2", "vec.num_envs=1", "compile=false", "hydra.run.dir=run"


@pytest.mark.parametrize(
    "command",
    [
        ("-c", _CHEETAH.format("sync")),
        slow(("-c", _CHEETAH.format("subproc"))),
        slow(("-c", _UNSTABLE)),
        *(slow((*_RUN, "env=half_cheetah", f"vec={vec}")) for vec in ("mujoco", "external")),
        slow((*_RUN, "env=half_cheetah", "check_env=true", "num_workers=1")),
        slow((*_RUN, "env=dmc", "env.task=cheetah-run")),
    ],
)
def test_mujoco_prints_its_warnings_and_writes_no_file(command):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert not list(Path().rglob("MUJOCO_LOG.TXT"))
    assert "settotalmass" in done.stdout + done.stderr or "unstable" in done.stdout + done.stderr


@pytest.mark.parametrize("id", ["FetchReach-v4", slow("HandReach-v3"), slow("FrankaKitchen-v1")])
def test_robots_under_a_newer_mujoco_name_the_version_that_works(id):
    with pytest.raises(ConfigError, match=r"under MuJoCo 4.*mujoco==3\.11"):
        make_gym(f"gymnasium_robotics:{id}")
