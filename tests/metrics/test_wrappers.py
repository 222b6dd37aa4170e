from functools import partial

import numpy as np
import pytest
from gymnasium import spaces, wrappers

import rl
from rl.core.errors import ConfigError
from rl.envs.config_wrappers import Wrapped
from rl.system.recipe import Recipe
from tests.commands import SMALL, probe, refusal, resume, rows, run_here, slow, team_probe, train
from tests.envs.playing import opened, resumed
from tests.metrics.own_envs import OWN, Levels, own_env
from tests.probes import Clock, Sampler

SHORT = (*SMALL["ppo"], "total_steps=150", "log.every=50")
CLOCK = (*SHORT, *probe("Clock", length=3))


def wrapper(section, name, target, **keys):
    return [f"+{section}.{name}.{key}={value}" for key, value in {"_target_": target, **keys}.items()]


def affine(section, name, **keys):
    return wrapper(section, name, f"{OWN}.Affine", **keys)


@pytest.mark.parametrize("vec", [["vec=sync"], slow(["vec=thread"]), slow(["vec=subproc", "num_workers=2"])])
def test_wrappers_apply_in_the_order_written_and_shaping_only_in_training(vec):
    both = *affine("wrappers", "z", plus=1), *affine("wrappers", "a", times=10)
    result = train("run", *CLOCK, *vec, *affine("train_wrappers", "shape", plus=100), *both)
    assert result["eval_return"] == 3 * (1 + 1) * 10
    assert {(r["train/return"], r["train/shaped_return"]) for r in rows("run", "train/return")} == {(60, 360)}


@pytest.mark.slow
def test_a_wrapped_run_resumes_exactly_and_its_policy_says_what_it_expects(capsys):
    stack = wrapper("wrappers", "stack", "gymnasium.wrappers.FrameStackObservation", stack_size=2)
    noise = wrapper(
        "train_wrappers", "sticky", "gymnasium.wrappers.StickyAction", repeat_action_probability=0.5
    )
    overrides = *SHORT, "env=cartpole", "agent.learning_rate_schedule=constant", *stack, *noise
    whole, _ = train("whole", *overrides, "total_steps=300"), train("parts", *overrides)
    result = resume("parts", "total_steps=300")
    assert (result["weights_sha256"], result["exact"]) == (whole["weights_sha256"], True)
    with pytest.raises(ValueError, match=r"(?s)\(2, 4\).*inside gymnasium.wrappers.FrameStackObservation"):
        rl.load_policy("parts")([0.0] * 4)
    run_here("rl.evaluate", "parts", "--episodes=2")
    assert "Mean return" in capsys.readouterr().out


NORMALIZE = "gymnasium.wrappers.NormalizeObservation"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (wrapper("wrappers", "n", NORMALIZE), "NormalizeObservation|agent.normalize_observations=true"),
        slow(wrapper("train_wrappers", "n", NORMALIZE), "NormalizeObservation|agent.normalize_observations"),
        (own_env("normalized"), "NormalizeObservation|agent.normalize_observations=true"),
        slow(wrapper("wrappers", "n", "gymnasium.wrappers.NormalizeReward"), "agent.normalize_rewards=true"),
        (["vec=gpu", *affine("wrappers", "mine")], "wrappers.mine|vec=sync"),
        slow(["vec=envpool", *affine("train_wrappers", "mine")], "train_wrappers.mine|vec=sync"),
        (
            wrapper("train_wrappers", "t", "gymnasium.wrappers.TimeAwareObservation"),
            "train_wrappers.t|under wrappers",
        ),
        slow(affine("wrappers", "mine", tims=2), "wrappers.mine|tims"),
        slow([*team_probe("Shifts"), "agent=ippo", *affine("wrappers", "mine")], "wrappers.mine|PettingZoo"),
    ],
)
def test_a_wrapper_that_cannot_apply_is_refused_by_name(overrides, words):
    message = refusal(train, "run", *SHORT, *overrides)
    assert all(word in message for word in words.split("|")), message


def test_lives_do_not_cut_up_the_logged_return():
    train("run", *SHORT, *probe("Clock", length=6), *wrapper("train_wrappers", "lives", f"{OWN}.Lives"))
    assert {(row["train/return"], row["train/shaped_return"]) for row in rows("run", "train/return")} == {
        (6, 2)
    }


def test_a_wrappers_state_dict_does_not_stand_for_the_envs():
    make = Wrapped(partial(Clock, 5), (Recipe(Levels, {}, key="wrappers.levels"),))
    assert resumed(partial(opened, make), 8) is None


def test_a_training_wrapper_may_widen_the_observations_but_not_rescale_them():
    def made(kind, **keys):
        return Wrapped(partial(Sampler, "unit"), (), (Recipe(kind, keys, key="train_wrappers.mine"),))()

    made(wrappers.TransformObservation, func=abs, observation_space=spaces.Box(-2, 2, (1,)))
    with pytest.raises(ConfigError, match="changes the observation_space"):
        made(wrappers.TransformObservation, func=abs, observation_space=spaces.Box(0, 1, (1,)))
    with pytest.raises(ConfigError, match="changes the observation_space"):
        made(wrappers.RescaleObservation, min_obs=np.float32(-9), max_obs=np.float32(9))
