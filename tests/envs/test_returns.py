"""What reset and step may return, and what is said of the old Gym style."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers

from rl.core.errors import ConfigError, SubEnvContractError
from rl.envs.checks.random_play import check_env
from rl.envs.gym import make_gym
from rl.vec import make_vec
from tests.commands import refusal, slow, train
from tests.envs.playing import assert_same, opened, played, resumed
from tests.habits import Boxed, FourValues, NoInfo
from tests.team_probes import Roles, Shifts

BOXES = {
    "array": lambda value: np.full((1,), value),
    "matrix": lambda value: np.full((1, 1), value, np.float32),
    "no-axes": np.array,
    "list": lambda value: [value],
    "tensor": lambda value: torch.tensor([[value]], requires_grad=type(value) is float),
    "int": lambda value: value if type(value) is float else int(value),
}
OLD = {
    "NoSeed": "reset takes no seed and no options",
    "NoOptions": "reset takes no options",
    "NoInfo": "reset returns no info",
    "FourValues": "step returns four values",
}


class BoxedTeam(Shifts):
    def __init__(self, box):
        super().__init__()
        self.box = box

    def step(self, actions):
        observations, *outcome, infos = super().step(actions)
        return observations, *({a: self.box(v) for a, v in each.items()} for each in outcome), infos


@pytest.mark.parametrize("box", BOXES.values(), ids=BOXES)
def test_any_one_element_reward_or_flag_is_taken(box):
    wanted = played(partial(Boxed, lambda value: value))
    for backend in ("sync", "thread"):
        assert_same(played(partial(Boxed, box), backend), wanted)
    assert_same(played(partial(BoxedTeam, box)), played(Shifts))
    assert resumed(partial(opened, partial(Boxed, box)), 8) is None
    check_env(partial(Boxed, box))


def test_a_child_process_takes_them_too():
    assert_same(played(Boxed, "subproc", num_processes=1), played(partial(Boxed, lambda value: value)))


@pytest.mark.parametrize("name", ["reward", "terminated", "truncated"])
def test_a_longer_one_is_refused_by_name(name):
    make = partial(Boxed, lambda value: [value, value], name)
    with pytest.raises(SubEnvContractError, match=f"Sub-env 0 gave 2 values as {name}"):
        played(make)
    with pytest.raises(ConfigError, match=f"step 1: it gave 2 values as {name}"):
        check_env(make)
    with pytest.raises(SubEnvContractError, match="2 values as early's reward"):
        played(partial(BoxedTeam, lambda value: [value, value]))


def first_step(make, backend):
    with make_vec(make, 1, backend) as envs:
        envs.reset()
        envs.step(envs.action_space.sample())


class Passing(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OLD)
@pytest.mark.parametrize("backend", ["sync", "thread", slow("subproc")])
def test_the_old_gym_style_is_named(name, backend):
    id = f"tests.habits:{name}-v0"
    makers = partial(gymnasium.make, id), lambda: wrappers.FrameStackObservation(Passing(make_gym(id)), 2)
    for make in makers:
        for action in (
            partial(played, make, backend, [0]),
            partial(first_step, make, backend),
            partial(check_env, make),
        ):
            with pytest.raises(
                (SubEnvContractError, ConfigError), match=f"old gym API: its {OLD[name]}"
            ) as caught:
                action()
            assert "Traceback" not in str(caught.value)


def test_training_gives_one_message():
    text = refusal(train, "run", "env=gym", "env.id=tests.habits:NoInfo-v0", "vec=subproc", "vec.num_envs=1")
    assert "returns no info" in text
    assert "return (observation, info)" in text
    assert "Traceback" not in text


def test_an_old_team_is_named():
    class Old(Shifts):
        def reset(self, seed=None, options=None):
            return super().reset()[0]

    with pytest.raises(SubEnvContractError, match="reset returns no info"):
        played(Old)


def test_a_turn_based_env_made_parallel_is_not_taken_for_an_old_one():
    from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec_wrapper

    class Turns(parallel_to_aec_wrapper):
        def reset(self, seed=None, options=None):
            super().reset(seed, options)

    assert played(lambda: aec_to_parallel(Turns(Roles())), count=1)["terminated"].all()


def test_a_wrapper_may_adapt_an_old_env():
    class Old(NoInfo, FourValues):
        pass

    class Adapter(gymnasium.Wrapper):
        def reset(self, **arguments):
            return self.env.reset(**arguments), {}

        def step(self, action):
            return *self.env.step(action)[:3], False, {}

    assert played(lambda: Adapter(Old()))["terminated"].any()
