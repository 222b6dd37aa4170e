"""python -m rl.record"""

import os
import signal
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest

import rl
from tests.batched_probes import batched
from tests.commands import SMALL, Started, refusal, run_here, slow, team_probe, train, until
from tests.data_probes import DOORS, LAMP


def record(run, output, *arguments):
    run_here("rl.record", run, f"--output={output}", *arguments)
    return minari.MinariDataset(Path(output, "data").resolve())


def test_the_episodes_are_the_envs_and_the_actions_the_policys(finished_run, capsys):
    dataset = record(finished_run, "my data", "--episodes=2", "--max-steps=30", "env.kwargs.g=3")
    policy, env = rl.load_policy(finished_run), dataset.recover_environment()
    assert (dataset.total_episodes, dataset.total_steps, env.unwrapped.g) == (2, 60, 3)
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata([0, 1]), strict=True):
        observation, _ = env.reset(seed=about["seed"])
        for step, action in enumerate(episode.actions):
            assert (observation == episode.observations[step]).all() and action == policy(observation)
            observation, reward, *_ = env.step(action)
            assert reward == episode.rewards[step]
        assert (observation == episode.observations[-1]).all()
        assert episode.truncations.tolist() == [False] * 29 + [True] and not episode.terminations.any()
    origin = dataset.storage.metadata["manyfold"]
    assert (origin["run"]["env_steps"], origin["actions"]) == (policy.env_steps, "deterministic")
    assert dataset.spec.dataset_id == "my_data-v0"
    assert "2/2" in capsys.readouterr().err

    before = Path("my data/data/main_data.hdf5").read_bytes()
    assert "never written over" in refusal(record, finished_run, "my data", "--episodes=1")
    assert Path("my data/data/main_data.hdf5").read_bytes() == before
    assert os.listdir() == ["my data"]


@pytest.mark.parametrize("kind", ["--stochastic", slow("--random")])
def test_drawn_actions_repeat_with_their_seed(finished_run, kind):
    one, again, other = (
        record(finished_run, name, "--episodes=1", "--max-steps=20", kind, f"--seed={seed}")[0]
        for name, seed in (("one", 0), ("again", 0), ("other", 1))
    )
    assert (one.actions == again.actions).all() and (one.actions != other.actions).any()
    assert np.std(one.actions - [*map(rl.load_policy(finished_run), one.observations[:-1])]) > 0.5


@pytest.mark.slow
def test_images_are_exact_and_infos_are_kept():
    train("run", *SMALL["dqn"], *LAMP, "total_steps=1")
    dataset = record("run", "d", "--episodes=1", "--infos")
    (about,) = dataset.storage.get_episode_metadata([0])
    first, _ = gymnasium.make("Lamp-v0").reset(seed=about["seed"])
    assert all(np.array_equal(dataset[0].observations[key][0], value) for key, value in first.items())
    assert dataset[0].terminations.tolist() == [False] * 4 + [True]
    assert dataset[0].infos.keys() == {"cost"}
    np.testing.assert_equal(dataset[0].infos["cost"], [np.nan, 0.5, 1, 1.5, 2, 2.5])


@pytest.mark.slow
def test_a_simulators_time_out_keeps_its_last_observation():
    train("run", *SMALL["ppo"], *batched("Clock"), "eval.episodes=0", "total_steps=1")
    terminated, timed_out, *others = record("run", "d", "--episodes=6", "--random")
    assert len(others) == 4
    assert terminated.rewards.tolist() == [1, 2] and terminated.terminations[-1]
    assert timed_out.observations["critic"].ravel().tolist() == [0, 10, 20, 30] and timed_out.truncations[-1]


@pytest.mark.slow
@pytest.mark.parametrize("vec", ["vec=envpool", "vec=gpu", "vec=external"])
def test_other_backends_record_and_learn_from_it(vec):
    train("run", *SMALL["sac"], vec, "total_steps=1")
    dataset = record("run", "d", "--episodes=3")
    assert [len(episode) for episode in dataset] == [200] * 3
    assert train("offline", *SMALL["iql"], vec, "dataset=d", "total_steps=8")["status"] == "finished"


@pytest.mark.parametrize(
    "overrides",
    [SMALL["dqn"], slow((*SMALL["ppo"], "+env.kwargs.parts=true")), slow((*SMALL["dqn"], "vec=external"))],
)
def test_random_actions_are_all_that_the_mask_allows(overrides):
    train("run", *overrides, *DOORS, "total_steps=1")
    (episode,) = record("run", "d", "--episodes=1", "--random")
    shut = episode.observations["action_mask"][:-1, :3].argmin(-1) + 1
    taken = set(zip(shut, episode.actions.reshape(60, -1)[:, 0], strict=True))
    assert taken == {(1, 2), (1, 3), (2, 1), (2, 3), (3, 1), (3, 2)}


@pytest.mark.slow
def test_a_key_that_minari_could_not_read_back_is_refused_at_the_start():
    train("run", *SMALL["dqn"], *DOORS, "+env.kwargs.key=arm/joints", "total_steps=1")
    assert "key 'arm/joints'" in refusal(record, "run", "d", "--episodes=1000000")
    assert os.listdir() == ["run"]


@pytest.mark.slow
def test_a_team_is_refused():
    train("run", *SMALL["ippo"], *team_probe("Shifts"), "total_steps=1")
    assert "this run trained a team" in refusal(record, "run", "d", "--episodes=1")
    assert not Path("d").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_leaves_no_dataset_and_the_next_command_tidies_up(finished_run, number):
    with Started("-m", "rl.record", finished_run, "--episodes=1000000", "--output=sets/d") as command:
        until(lambda: any(path.stat().st_size > 50_000 for path in Path("sets").rglob("*.hdf5")))
        assert "Another command is recording" in refusal(record, finished_run, "sets/d", "--episodes=1")
        command.process.send_signal(number)
        assert command.wait()
    assert os.listdir("sets") == [".d.partial"] * (number == signal.SIGKILL)
    assert len(record(finished_run, "sets/d", "--episodes=1")) == 1
    assert os.listdir("sets") == ["d"]
