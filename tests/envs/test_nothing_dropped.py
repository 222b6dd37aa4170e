"""What an env shows and pays reaches the agent, even from arrays that the env reuses."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import wrappers
from minigrid.core.mission import MissionSpace
from pettingzoo.utils.wrappers import DelayObservationParallelV1

import rl
from rl.core.errors import ConfigError, TrainingError
from rl.core.rows import stacked, valid_transitions
from rl.envs.checks.api import BreachError
from rl.envs.minigrid import make_minigrid
from rl.envs.team_wrappers import AlwaysPresent
from rl.envs.teams import TeamEnv, make_pettingzoo
from rl.vec.host import HostEnvs
from tests.commands import QUICK, slow, train
from tests.rollouts import CPU
from tests.space_probes import Bequest, Counter

TEAM = (*QUICK, "agent=ippo", "vec.num_envs=4", "agent.rollout_steps=32", "agent.minibatch_size=64")


def played(make, actions, backend="sync"):
    envs = HostEnvs(make, CPU, backend, 1)
    try:
        return stacked([envs.reset([0]), *map(envs.step, actions)])
    finally:
        envs.close()


def wrapped(wrapper, reuse):
    return wrappers.TimeLimit(wrapper(Counter(reuse)), 99)


@pytest.mark.parametrize("backend", ["sync", slow("thread")])
@pytest.mark.parametrize(
    "wrapper",
    [
        partial(wrappers.FrameStackObservation, stack_size=3),
        partial(wrappers.DelayObservation, delay=2),
        partial(wrappers.MaxAndSkipObservation, skip=3),
        partial(wrappers.StickyAction, repeat_action_probability=0.5),
        partial(wrappers.RepeatAction, num_repeats=2),
    ],
)
def test_an_env_may_reuse_its_observation_and_write_into_its_action(wrapper, backend):
    actions = torch.linspace(0.1, 1, 14).view(-1, 1, 1, 1)
    fresh = [*played(partial(wrapped, wrapper, False), actions, backend).items()]
    reused = played(partial(wrapped, wrapper, True), actions, backend)
    assert all(torch.equal(field, reused[name]) for name, field in fresh)
    if wrapper.func is wrappers.FrameStackObservation:
        assert reused["observation"][:4, 0, 0, :, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


def test_a_team_may_reuse_its_observations():
    class Reuses(Bequest):
        def step(self, actions):
            seen, *rest = super().step(actions)
            self.kept = getattr(self, "kept", seen["heir"])
            self.kept[:] = seen["heir"]
            return seen | {"heir": self.kept}, *rest

    rows = played(lambda: DelayObservationParallelV1(Reuses(), 1), torch.ones(2, 1, 2, dtype=torch.int64))
    assert rows["observation"][2, 0, 1].tolist() == [1, 1]


@pytest.mark.parametrize("where", ["agents", "observations", "rewards", "terminated"])
def test_an_agent_without_a_slot_is_refused(where):
    env = TeamEnv(Bequest(stranger=where))
    env.reset(seed=0)
    with pytest.raises(BreachError, match="'stranger', which is not among its possible_agents"):
        env.step(np.zeros(2, int))


def test_an_agent_without_a_success_flag_has_failed():
    class Flags(Bequest):
        def step(self, actions):
            return *super().step(actions)[:4], {"heir": {"is_success": True}} if self.time == 3 else {}

    env = TeamEnv(Flags(late=0))
    env.reset(seed=0)
    infos = [env.step(np.zeros(2, int))[4] for _ in range(3)]
    assert set(infos[-1]["outcomes"].values()) == {0.5}


def test_a_reward_for_joining_comes_with_the_first_step():
    rows = played(partial(Bequest, late=0, welcome=5), torch.ones(3, 1, 2, dtype=torch.int64))
    assert (rows["rewards"][1:] * valid_transitions(rows))[:, 0, 1].tolist() == [0, 5, 0]
    assert rows["rewards"].sum() == 5


def test_a_reward_after_leaving_stops_the_run_unless_the_agent_is_kept():
    with pytest.raises(TrainingError, match=r"pays giver while that agent is absent.*AlwaysPresent"):
        rl.fit(*TEAM, env=Bequest, folder="refused")
    rows = played(lambda: AlwaysPresent(Bequest()), torch.ones(3, 1, 2, dtype=torch.int64))
    assert (rows["rewards"][1:] * valid_transitions(rows))[:, 0, 0].tolist() == [0, 0, 1]
    assert rows["terminated"][:, 0].tolist() == [[False] * 2] * 3 + [[True] * 2]


@pytest.mark.slow
def test_a_kept_agent_learns_from_a_reward_after_leaving():
    present = "+wrappers.present._target_=rl.envs.team_wrappers.AlwaysPresent"
    for late in (1, -1):
        env, overrides = partial(Bequest, late), (present, "total_steps=300", "agent.learning_rate=3e-3")
        result = rl.fit(*TEAM, *overrides, env=env, folder=f"run{late}")
        assert result.summary["eval_return"] == max(late, 0) / 2


@pytest.mark.parametrize(
    "id", ["MiniGrid-GoToDoor-5x5-v0", "MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToLocal-v0"]
)
def test_each_mission_is_shown_as_its_own_words(id):
    env, shown = make_minigrid(id), set()
    for seed in range(12):
        observation = env.reset(seed=seed)[0]
        assert observation in env.observation_space
        shown.add((env.unwrapped.mission, tuple(observation["mission"])))
    texts, codes = map(set, zip(*shown, strict=True))
    assert len(texts) == len(codes) == len(shown) > 2


def test_a_mission_that_varies_undeclared_is_refused(monkeypatch):
    monkeypatch.setattr(
        "minigrid.envs.gotodoor.MissionSpace", lambda **_: MissionSpace(lambda: "go to the door")
    )
    env = make_minigrid("MiniGrid-GoToDoor-5x5-v0")
    with pytest.raises(BreachError, match="does not declare"):
        [env.reset(seed=seed) for seed in range(9)]


@pytest.mark.slow
def test_dooms_notifications_are_shown():
    from rl.envs.vizdoom import Doom

    with Doom("VizdoomBasicNotifications-v1") as env:
        shown = set()
        for seed in range(8):
            seen = [env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(3))]
            assert all(each in env.observation_space for each in seen)
            shown.add(sum(each["notifications"] for each in seen).tobytes())
    assert len(shown) > 1


@pytest.mark.parametrize("id", ["classic/rps-v2", slow("pettingzoo.classic.rps_v2"), slow("sisl/pursuit-v6")])
def test_pettingzoos_own_envs_train(id):
    small = "+env.kwargs.max_cycles=3", "agent.rollout_steps=8", "agent.minibatch_size=16", "vec.num_envs=1"
    result = train("run", "env=pettingzoo", f"env.id={id}", "agent=mappo", *small, "total_steps=6")
    assert result["status"] == "finished"


@pytest.mark.parametrize(
    ("id", "message"), [("sisl/pursuit-v4", "Available version"), ("classic/tictactoe-v3", "turn-based")]
)
def test_an_id_that_pettingzoo_lacks_is_explained(id, message):
    with pytest.raises(ConfigError, match=message):
        make_pettingzoo(id)
