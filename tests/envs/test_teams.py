"""The PettingZoo adapter, from the env to the run folder."""

import json
import sys
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rl
from rl.core.rows import real_steps, stacked, valid_transitions
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.nets.preprocessor import Preprocessor
from rl.ops.teams import team_metrics
from rl.vec import SubEnvError, make_vec
from rl.vec.host import HostEnvs
from tests.commands import SMALL, refusal, rows, run_here, team_probe, train
from tests.rollouts import CPU
from tests.team_probes import Motley, Shifts


def played(envs, steps):
    actions = torch.zeros(envs.spec.num_envs, 3, dtype=torch.int64)
    try:
        return stacked([envs.reset([0] * envs.spec.num_envs), *(envs.step(actions) for _ in range(steps))])
    finally:
        envs.close()


def by_agent(flags):
    return ["".join(".x"[flag] for flag in column) for column in flags[:, -1].T.tolist()]


@pytest.mark.parametrize("backend", ["sync", "thread", "subproc"])
def test_agents_that_leave_and_join_keep_their_slots(backend):
    got = played(HostEnvs(Shifts, CPU, backend, 2), 6)
    assert by_agent(got["alive"]) == ["xx...xx", "xxx..xx", ".xxx..x"]
    assert by_agent(got["truncated"]) == [".......", "...x...", "....x.."]
    assert by_agent(got["terminated"]) == ["..xxx..", "....x..", "x....x."]
    assert by_agent(valid_transitions(got)) == ["xx...x", "xxx..x", ".xxx.."]
    assert by_agent(real_steps(got)) == ["xxxx.x"] * 3
    # A truncated agent keeps its last observation, and the state comes with the last step too.
    assert got["observation"][:5, 1, :, 0].T.tolist() == [
        [1, 11, 0, 0, 0],
        [2, 12, 22, 32, 0],
        [0, 13, 23, 33, 43],
    ]
    assert got["rewards"][:6, 1].sum(0).tolist() == [2, 6, 9]
    assert got["state"][:, 1, 0, 0].tolist() == [0, 1, 2, 3, 4, 0, 1]


def test_without_a_state_the_observations_are_joined():
    got = played(HostEnvs(partial(Shifts, with_state=False), CPU, "sync", 2), 3)
    assert torch.equal(got["state"][:, :, 0], got["observation"])


def test_no_transition_touches_a_step_that_a_crash_lost(tmp_path):
    got = played(HostEnvs(partial(Shifts, crash=tmp_path / "once"), CPU, "subproc", 1, max_restarts=1), 4)
    assert by_agent(valid_transitions(got)) == ["x..x", "x..x", "...."]
    assert by_agent(real_steps(got))[0] == "x..x"


def test_make_vec_takes_a_parallel_env():
    with make_vec(Shifts, 2) as envs:
        envs.reset(seed=0)
        observations, rewards, *_ = envs.step(envs.action_space.sample())
    assert (observations["rewards"][0].tolist(), rewards.tolist()) == ([1, 2, 0], [1, 1])


def test_unequal_spaces_are_padded_and_mapped_back():
    seen = spaces.Discrete(2), spaces.Box(0, 9, (3,))
    team = Team(("a", "b"), seen, (spaces.Discrete(2, start=7), spaces.Discrete(3)))
    masks, observations = team.packed({"a": 1, "b": np.float32([4, 5, 6])}, {})
    assert (masks.tolist(), observations.tolist()) == ([[1, 1, 0], [1, 1, 1]], [[0, 1, 0], [4, 5, 6]])
    assert team.unpacked(np.array([1, 2]), "ab") == {"a": 8, "b": 2}
    images = tuple(spaces.Box(0, 255, shape, np.uint8) for shape in ((1, 2), (2, 1)))
    team = Team(("a", "b"), images, (spaces.Box(0, 4, (1,)), spaces.Box(-3, 1, (2,))))
    assert team.packed({"a": np.uint8([[1, 2]])}, {})[0].tolist() == [[[1, 2], [0, 0]], [[0, 0], [0, 0]]]
    actions = team.unpacked(np.array([[0.5, 1], [-1, 0]]), "ab")
    assert (actions["a"].tolist(), actions["b"].tolist()) == ([3], [-3, -1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "shared"),
    [
        ({"observations": ["dict", "dict"], "actions": ["multi_discrete"] * 2}, True),
        ({"actions": ["box", "unit"]}, True),
        ({"masks": "observation"}, True),
        ({"masks": "info"}, False),
        ({"observations": ["unit", "tuple", "box"], "actions": ["box", "discrete", "multi_binary"]}, False),
    ],
)
def test_any_team_trains_and_its_saved_policy_plays(arguments, shared):
    sharing = (f"agent.share_parameters={shared}", "agent.memory=4", "agent.sequence_length=4")
    train("run", *SMALL["mappo"], *team_probe("Motley", **arguments), *sharing, "total_steps=40")
    policy, env = rl.load_policy("run"), Motley(**arguments)
    observations, infos = env.reset(seed=1)
    while env.agents:  # The env asserts each action, here as in training.
        observations, *_, infos = env.step(policy(observations, infos))
    with pytest.raises(ValueError, match="dict of observations by agent"):
        policy(observations["a0"])


def test_returns_are_logged_for_each_agent_and_the_team(capsys):
    result = train("run", *SMALL["ippo"], "total_steps=50", "check_env=true")
    run_here("rl.evaluate", "run", "--episodes=2", "--json")
    evaluated = json.loads(capsys.readouterr().out.splitlines()[-1])
    wanted = {
        "return/early": 2,
        "return/cut": 6,
        "return/late": 9,
        "collective_return": 17,
        "equality": 1 - 28 / 102,
    }
    assert {key: evaluated[key] for key in wanted} == pytest.approx(wanted)
    for kind in ("train", "eval"):
        row = rows("run", f"{kind}/return")[-1]
        assert {key: row[f"{kind}/{key}"] for key in wanted} == pytest.approx(wanted)
        assert (row[f"{kind}/return"], row[f"{kind}/length"]) == pytest.approx((17 / 3, 4))
    assert result["env_steps"] == 52  # Two rounds of 2 x 16 rows, less 12 resets.


def test_equality():
    equalities = [
        team_metrics("ab", torch.tensor([r]))["equality"].item()
        for r in ([0.0, 0], [3.0, 3], [0.0, 8], [-1.0, -3])
    ]
    assert equalities == [1, 1, 0.5, 0.75]


@pytest.mark.slow
def test_a_team_with_memory_exports():
    train(
        "run",
        *SMALL["mappo"],
        *team_probe("Motley", actions=["unit"] * 2),
        "agent.memory=4",
        "total_steps=20",
    )
    run_here("rl.export", "run")
    session, policy = onnxruntime.InferenceSession("run/policy.onnx"), rl.load_policy("run")
    carry = np.zeros((1, 2, 4), np.float32)
    for x in (0.5, -1, 0.5):
        seen = {"a0": np.float32([x]), "a1": np.float32([[x, 3], [0, -20]])}
        slots = np.float32([[[x, 0, 0, 0], [x, 3, 0, -20]]])
        actions, carry = session.run(None, {"observation": slots, "carry.actor": carry})
        assert actions[0] == pytest.approx(np.array(list(policy(seen).values())), rel=1e-3, abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("env=mpe", "agent=pqn"), "PQN cannot train teams"),
        (("env=harvest", "agent=sac", "vec=gpu", "vec.num_envs=2"), "SAC cannot train teams"),
        (("env=cartpole", "agent=mappo"), "needs a team's global state"),
        ((*team_probe("Motley", actions=["box", "discrete"]), "agent=ippo"), "agent.share_parameters=false"),
        (("env=pettingzoo", "env.id=tests.envs.test_teams"), "turn-based"),
        (
            (
                "env=gym",
                "env.id=x",
                "~env.id",
                "~env.kwargs",
                "~env.frame_stack",
                "~env.action_mask",
                "env._target_=mpe2.simple_v3.env",
            ),
            "turn-based",
        ),
        (("env=pettingzoo", "env.id=nowhere"), "cannot be imported"),
        (("env=mpe", "env.scenario=spread"), "Choose from: collect_treasure, "),
        (("env=mpe", "+env.kwargs.agents=2"), "env.kwargs does not suit"),
        (
            ("env=mpe", "env.scenario=simple_tag", "vec=gpu", "vec.num_envs=4"),
            "only simple_spread is batched",
        ),
        (("env=highway", "env.id=highway-slow-v0"), "highway-fast-v0"),
        (("env=vizdoom", "env.id=Basic"), "VizdoomBasic-v1"),
        (("env=atari", "env.game=pong"), "Did you mean Pong?"),
        (("env=cleanup", "env.num_agents=11"), "room for 10"),
    ],
)
def test_what_cannot_train_is_refused_with_the_reason(overrides, message):
    assert message in refusal(train, "run", *overrides)


def env():
    """This module has an `env` and no `parallel_env`, as PettingZoo's board games do."""


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("mpe", "mpe2"),
        ("highway", "highway_env"),
        ("vizdoom", "vizdoom.gymnasium_wrapper"),
        ("atari", "ale_py"),
        ("smarts", "sumo"),
    ],
)
def test_a_missing_extra_names_its_install_command(name, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"rl.envs.{name}", raising=False)
    monkeypatch.delattr(rl.envs, name, raising=False)
    assert f"pip install -e '.[{name}]'" in refusal(train, "run", f"env={name}")


def test_unequal_images_stay_images_beside_masks_and_only_they_are_images_in_the_state():
    seen = [
        spaces.Dict(
            view=spaces.Box(0, 255, (n, n, 3), np.uint8),
            near=spaces.Box(0, 1, (4, 5)),
            action_mask=spaces.MultiBinary(5),
        )
        for n in (9, 11)
    ]
    team = Team(("a", "b"), tuple(seen), (spaces.MultiDiscrete([2, 3]),) * 2)
    observation = seen[0].sample() | {"action_mask": (np.int8([0, 1]), np.int8([1, 0, 1]))}
    masks, _, views = team.packed({"a": observation}, {})
    assert (masks[0].tolist(), views[0].sum()) == ([0, 1, 1, 0, 1], observation["view"].sum())
    assert np.array_equal(views[0, :9, :9], observation["view"])
    spec = EnvSpec.of_team(team, 1, None)
    shapes = [
        [image.shape for image in Preprocessor(spec, False, state=state).images] for state in (False, True)
    ]
    assert shapes == [[(11, 11, 3)], [(2, 11, 11, 3)]]


def test_a_mask_that_comes_only_after_the_reset_is_refused():
    class Late(Shifts):
        def step(self, actions):
            *seen, rewards, terminated, truncated, infos = super().step(actions)
            return (
                *seen,
                rewards,
                terminated,
                truncated,
                infos | {"cut": {"action_mask": [1, 0]}} if self.time > 1 else infos,
            )

    with pytest.raises(SubEnvError, match="at the reset too"):
        played(HostEnvs(Late, CPU, "sync", 1), 2)
