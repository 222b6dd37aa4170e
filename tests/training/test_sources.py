"""Calling the envs' methods, and reading their infos, through a source of rounds."""

import contextlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from rl.compile.accelerator import Accelerator
from rl.core.errors import ConfigError, SubEnvContractError
from rl.core.seeding import Role, derived_seeds
from rl.envs.classic import Pendulum
from rl.training.collector import Collector
from rl.training.workers import Workers
from rl.vec.device.autoreset import AutoresetEnvs
from rl.vec.host import HostEnvs
from tests.envs.playing import assert_same, resumed, steps, stored
from tests.habits import Informing
from tests.rollouts import AGENTS, CPU, SMALL_NET
from tests.team_probes import Shifts

NAN = torch.nan
KEYS = ("time", "success", "never", ("pair", (2,)))


def started(source, keys=KEYS, state=None):
    torch.manual_seed(0)
    policy = AGENTS["ppo"](source.spec, SMALL_NET).policy
    assert source.start(policy, 7, Accelerator(), state, keys) == []
    return source


def collector(make=Informing):
    return Collector(HostEnvs(make, CPU, "sync", 2), CPU, 0)


def test_infos_are_aligned_like_rewards_and_nan_where_missing():
    source = started(collector())
    rows = source.collect().rows
    assert_same(rows["info.time"][:, 0, 0], torch.tensor([NAN, 1, 2, 3, 4, 5, NAN, 1]))
    assert_same(rows["info.success"], torch.where(rows["terminated"], 1.0, NAN))
    assert rows["info.pair"][2].tolist() == [[[2, 0.5]]] * 2
    assert rows["info.never"].isnan().all()
    state = stored(source.state_dict())
    assert_same(started(collector(), state=state).collect().rows, source.collect().rows)
    assert not any("info" in name for name in started(collector(), (), state).collect().rows)


def test_a_resume_may_ask_for_more_infos():
    state = stored(started(collector(), ()).state_dict())
    assert started(collector(), state=state).collect().rows["info.time"][1].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("pair", r"info\['pair'\] with shape \(2,\)"),
        (("time", [3]), r"info\['time'\] with shape \(\)"),
        ("name", r"info\['name'\], which is no number"),
        ("nested", r"info\['nested'\], which is no number"),
    ],
)
def test_an_info_that_does_not_fit_is_refused(key, cause):
    with pytest.raises(SubEnvContractError, match=f"Sub-env 0 gave .*{cause}"):
        started(collector(), [key]).collect()


def test_each_agent_of_a_team_has_its_own_info():
    class Telling(Shifts):
        def _next(self):
            *outcome, infos = super()._next()
            return *outcome, {agent: {"letters": len(agent)} for agent in infos}

    letters = started(collector(Telling), ["letters"]).collect().rows["info.letters"]
    assert_same(letters[:4, 1], torch.tensor([[5, 3, NAN], [5, 3, 4], [5, 3, 4], [NAN, 3, 4]]))


def test_a_call_reaches_every_env_and_a_missing_method_is_named():
    source = started(collector())
    for name in ("set_levle", "level", "reset"):
        with pytest.raises(ConfigError, match=name):
            source.call(name)
    assert source.call("set_level", 2, plus=1) == [0, 0]
    assert source.collect().rows["rewards"][1].tolist() == [[3], [3]]


class Tunable(Pendulum):
    bonus = 0.0

    def set_bonus(self, bonus):
        self.bonus = bonus
        return "set"

    def advance(self, state, actions, uniforms):
        state, rewards, terminated = super().advance(state, actions, uniforms)
        return state, rewards * 0 + self.bonus, terminated


def tunable():
    return contextlib.closing(AutoresetEnvs(Tunable(), 2, CPU, stagger=False))


def test_a_batched_env_takes_one_call_and_must_give_the_infos_that_are_read():
    assert resumed(tunable, 3, ("set_bonus", 2.0), 1) is None
    with tunable() as envs, pytest.raises(ConfigError, match=r"info\['time'\].*no infos"):
        started(Collector(envs, CPU, 0)).collect()


@pytest.mark.slow
def test_a_compiled_batched_env_sees_what_a_call_changed():
    with tunable() as envs:
        envs.accelerate(Accelerator(compiles=True))
        envs.reset([0])
        assert steps(envs, 1)["rewards"].sum() == 0
        assert envs.call("set_bonus", 2.0) == ["set"]
        assert steps(envs, 1)["rewards"].sum() == 4


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workers_finish_the_round_in_flight_before_a_call(resumes):
    settings = SimpleNamespace(num_workers=2, policy_lag=1, worker_timeout=120, seed=0)
    make = partial(Workers, partial(HostEnvs, Informing, backend="sync", num_envs=1), CPU, settings)
    with contextlib.ExitStack() as stack:
        source = started(stack.enter_context(contextlib.closing(make())))
        rounds = [source.collect().rows]
        if resumes:
            state = stored(source.state_dict())
            source = started(stack.enter_context(contextlib.closing(make())), state=state)
        with pytest.raises(ConfigError, match="no method 'absent'"):
            source.call("absent")
        source.call("set_level", 3)
        assert source.call("seed_of") == derived_seeds(0, Role.TRAIN_ENV, range(2))
        rounds += [source.collect().rows for _ in range(2)]
    assert [rows["rewards"].max() for rows in rounds] == [0, 0, 3]
    alone = started(collector())
    assert_same([rows["info.pair"] for rows in rounds], [alone.collect().rows["info.pair"] for _ in rounds])
