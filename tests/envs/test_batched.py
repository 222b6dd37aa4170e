"""The batched torch envs against Gymnasium's."""

import gymnasium
import numpy as np
import pytest
import torch
from scipy import stats

from rl.core.errors import ConfigError, TrainingError
from rl.core.rows import stacked, valid_transitions
from rl.envs import classic
from rl.envs.batched import TorchSimulator
from rl.system.recipe import Recipe
from rl.vec.device import make_device_envs
from rl.vec.device.autoreset import AutoresetEnvs
from tests.commands import SMALL, refusal, resume, train
from tests.probes import UNIT
from tests.rollouts import CPU

# How far from 0 each part of a tested state may be, in Gymnasium's order.
RANGES = {
    "Pendulum-v1": [np.pi, 8],
    "CartPole-v1": [2.5, 3, 0.22, 3],
    "Acrobot-v1": [np.pi, np.pi, 6, 9],
    "MountainCar-v0": [0.9, 0.07],
    "MountainCarContinuous-v0": [0.9, 0.07],
}


@pytest.mark.parametrize("name", classic.BY_ID)
def test_the_same_state_and_action_give_the_same_step(name):
    ours, theirs, count = classic.BY_ID[name](), gymnasium.make(name).unwrapped, 2000
    states = np.random.default_rng(0).uniform(-1, 1, (count, len(RANGES[name]))) * RANGES[name]
    states[:, 0] -= 0.3 * ("Mountain" in name)
    states = states.astype(np.float32)
    theirs.action_space.seed(0)
    actions = np.array([theirs.action_space.sample() for _ in range(count)])
    actions = actions * np.float32(1.5) if actions.dtype.kind == "f" else actions  # Past the bounds too.
    wanted = []
    for state, action in zip(states, actions, strict=True):
        theirs.reset()
        theirs.state = state.astype(np.float64)
        wanted.append(theirs.step(action)[:3])
    observations, rewards, terminated = map(np.array, zip(*wanted, strict=True))

    names, columns = list(ours.start(torch.zeros(1, ours.num_uniforms))), torch.from_numpy(states)
    state = {names[0]: columns} if len(names) == 1 else dict(zip(names, columns.unbind(-1), strict=True))
    state, our_rewards, our_terminated = ours.advance(state, torch.from_numpy(actions), None)
    np.testing.assert_allclose(
        ours.observe(state), observations, rtol=1e-5, atol=2e-5 if "Acrobot" in name else 2e-6
    )
    np.testing.assert_allclose(our_rewards, rewards, rtol=1e-5, atol=1e-6)
    assert our_terminated.tolist() == terminated.tolist()
    assert terminated.any() == (name != "Pendulum-v1")
    assert ours.max_episode_steps == gymnasium.spec(name).max_episode_steps


@pytest.mark.parametrize("name", classic.BY_ID)
def test_starts_have_the_same_distribution(name):
    theirs = gymnasium.make(name)
    starts = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    envs = AutoresetEnvs(classic.BY_ID[name](max_episode_steps=1), 2000, CPU, stagger=False)
    actions = torch.from_numpy(np.stack([theirs.action_space.sample()] * 2000)).unsqueeze(1)
    opening, _, after_autoreset = envs.reset([0]), envs.step(actions), envs.step(actions)
    for step in (opening, after_autoreset):
        for ours, wanted in zip(step["observation"][:, 0].T, starts.T, strict=True):
            assert stats.ks_2samp(ours, wanted).pvalue > 1e-4


def test_resets_and_time_limits_fall_on_gymnasiums_steps():
    ours = AutoresetEnvs(classic.Pendulum(max_episode_steps=3), 2, CPU, stagger=False)
    theirs = gymnasium.make_vec("Pendulum-v1", 2, "sync", max_episode_steps=3)
    ours.reset([0])
    theirs.reset()
    for time in range(1, 10):
        step, (_, rewards, _, truncated, _) = ours.step(torch.zeros(2, 1, 1)), theirs.step(np.zeros((2, 1)))
        assert step["truncated"][:, 0].tolist() == truncated.tolist()
        assert (step["rewards"][:, 0] == 0).tolist() == (rewards == 0).tolist() == [time % 4 == 0] * 2
        assert step["first"].all() == (time % 4 == 0)


def test_staggered_clocks_spread_the_time_outs():
    envs = AutoresetEnvs(classic.Pendulum(max_episode_steps=10), 1000, CPU, stagger=True)
    envs.reset([0])
    counts = [envs.step(torch.zeros(1000, 1, 1))["truncated"].sum() for _ in range(10)]
    assert stats.chisquare(counts, [100] * 10).pvalue > 0.001


class Counting(TorchSimulator):
    """Sub-env 0 terminates at every second step and the others time out; all reset within the step."""

    observation_space = action_space = UNIT

    def __init__(self, num_envs, device, reward=1.0, rewards_shape=()):
        self.time = torch.zeros(num_envs, 1, device=device)
        self.rewards = torch.full((num_envs, *rewards_shape), reward)

    def reset(self, seed):
        return self.time.zero_()

    def step(self, actions):
        ended = self.time.add_(1).remainder_(2)[:, 0] == 0
        terminates = torch.arange(len(ended)) == 0
        return self.time, self.rewards, ended & terminates, ended & ~terminates


def test_a_simulator_that_resets_within_the_step():
    envs = make_device_envs(Recipe(Counting, {}), CPU, 2)
    rows = stacked([envs.reset([0]), *(envs.step(torch.zeros(2, 1, 1)) for _ in range(3))])
    assert rows["observation"][:, 0].flatten().tolist() == [0, 1, 0, 1]
    assert valid_transitions(rows)[..., 0].T.tolist() == [[True, True, True], [True, False, True]]


def test_a_simulator_trains_and_is_evaluated_on_itself(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/counting.yaml").write_text(f"_target_: {__name__}.Counting\n")
    overrides = (f"--config-dir={tmp_path}", *SMALL["ppo"], "env=counting", "total_steps=128")
    summary = train("run", *overrides, "vec=gpu", "eval.process=false")
    assert (summary["env_steps"], summary["eval_return"]) == (128, 2)
    assert resume("run", "total_steps=192")["exact"] is False
    assert "needs vec=gpu" in refusal(train, "other", *overrides)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"reward": float("nan")}, TrainingError, "non-finite reward .* step 1"),
        ({"rewards_shape": [1]}, ConfigError, "shape"),
    ],
)
def test_a_simulators_bad_output_is_refused(arguments, error, cause):
    envs = make_device_envs(Recipe(Counting, arguments), CPU, 2)
    with pytest.raises(error, match=cause):
        envs.reset([0])
        envs.check({name: field.unsqueeze(0) for name, field in envs.step(torch.zeros(2, 1, 1)).items()})
