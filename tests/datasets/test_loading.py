"""From a Minari dataset to batches, and what is refused on the way."""

import json
import shutil
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rl
from rl.buffers.uniform import UniformBuffer
from rl.core.agent import Needs, Progress
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
from rl.datasets import episodes
from rl.datasets.files import Dataset
from tests.commands import DATASETS, QUICK, SMALL, merged, refusal, resume, slow, team_probe, train
from tests.data_probes import DIAL, LAMP, Batches, Dial, dial_episode, write

CPU = torch.device("cpu")


def offline(*overrides, **objects):
    return rl.fit(*merged(*QUICK, *SMALL["iql"], "total_steps=1", *overrides), folder="run", **objects)


class Stored(list):
    """Stands in for the files, which Minari takes a millisecond an episode to write."""

    @property
    def steps(self):
        return sum(len(episode.rewards) for episode in self)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=6), st.integers(1, 3))
def test_each_step_is_one_transition_and_none_joins_two_episodes(shapes, n_step):
    """No episode has a flag of truncation. Rounds are short, so they split and join episodes."""
    wanted, stored = {}, Stored()
    for number, (length, terminated) in enumerate(shapes):
        start, fields = 100 * number, dial_episode(100 * number, length, terminated)
        stored.append(minari.EpisodeData(id=number, infos={}, **fields))
        for now in range(start, start + length):
            then = min(now + n_step, start + length)
            earned = sum(0.5**k * reward for k, reward in enumerate(range(now, then)))
            wanted[now] = earned, 0.5 ** (then - now) * (not terminated or then < start + length), then
    spec = EnvSpec(Dial.observation_space, Dial.action_space)
    buffer = UniformBuffer(spec, Needs(False, 1, 1.0, 4096, n_step, 0.5), CPU, 0, 4096)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(episodes, "_ROUND_BYTES", 1)
        for rows in episodes.DatasetRows(stored, spec, {}, strict=True):
            buffer.add(rows, Progress(0, 0, 0))
    batch, _ = buffer.sample()
    parts = (
        batch.observations["observation"],
        batch.rewards,
        batch.discounts,
        *batch.next_observations.values(),
    )
    found = zip(*(part.flatten().tolist() for part in parts), strict=True)
    assert {now: tuple(rest) for now, *rest in found} == wanted


def test_actions_reach_the_agent_in_its_units_and_the_normaliser_is_the_datas():
    actions = np.array([[10.0], [15], [30], [25]])  # Wider than the space's float32, as NumPy makes them.
    data = write("d", [dial_episode(0, 4, actions=actions), dial_episode(8, 4, actions=actions)])
    seen = Batches()
    result = offline(*DIAL, data, "total_steps=21", "clip_rewards=true", callbacks=[seen])
    observed = seen.batch.observations["observation"].flatten().long()
    assert seen.batch.actions.flatten().tolist() == torch.tensor([-1, -0.5, 1, 0.5])[observed % 4].tolist()
    assert seen.batch.rewards.flatten().tolist() == observed.clamp_max(1).tolist()
    assert result.summary["env_steps"] == 21
    shutil.rmtree("d-v0")
    acted_on = np.array([0, 1, 2, 3, 8, 9, 10, 11])
    features = rl.load_policy("run").module.encoder({"observation": torch.tensor([[11.0]])})
    assert features.item() == pytest.approx((11 - acted_on.mean()) / acted_on.std())


def test_what_minaris_collector_wrote_opens_by_its_id(monkeypatch):
    """It has Dict observations, JPEG images, actions that start at 1, and a last episode left unfinished."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(DATASETS))
    seen = Batches()
    offline(*LAMP, "dataset=lamp-v0", "agent.batch_size=256", callbacks=[seen])
    batch = seen.batch
    colours = batch.observations["observation['image']"][:, 0, 16, 16].argmax(-1)
    assert torch.equal(batch.actions.flatten(), colours)
    counts = batch.next_observations["observation['count']"].flatten()
    assert torch.equal(batch.discounts.flatten() == 0, counts == 5)
    assert len(batch.observations["observation['noise']"].unique(dim=0)) == 18


def test_the_stored_recording_gives_the_rows_that_it_always_did():
    """A run's checkpoint holds this digest, so stored runs resume only while it stays."""
    dataset = Dataset(str(DATASETS / "pendulum"))
    rounds = episodes.DatasetRows(dataset, EnvSpec(dataset.observation_space, dataset.action_space), {}, True)
    (rows,) = rounds
    assert rows["rewards"].sum() / 3 == pytest.approx(-208.4, abs=0.05)
    assert rounds.sha256.hexdigest()[:16] == "5bc830bd4bd855c6"


def test_frame_stacks_come_back_whole():
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Dial-v0"), 3)
    stacks = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]], np.float32)[..., None]
    both = [dial_episode(0, 3, observations=stacks + start) for start in (5, 20)]
    seen = Batches()
    offline(*DIAL, "env.frame_stack=3", write("d", both, env), "agent.batch_size=64", callbacks=[seen])
    found = {tuple(stack) for stack in seen.batch.observations["observation"].flatten(1).tolist()}
    assert found == {tuple(stack[:, 0] + start) for stack in stacks[:3] for start in (5, 20)}
    shutil.rmtree("run")
    with pytest.raises(ConfigError, match="not stacked and padded as the env's"):
        offline(*DIAL, "env.frame_stack=3", write("e", [dial_episode(0, 2, observations=stacks[1:])], env))


def with_one(name, value, place=1):
    values = dial_episode(0, 3)[name].astype(np.result_type(value, np.float32) if value is not True else bool)
    values[place] = value
    return {name: values}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_one("observations", np.nan), "episode 1: observations has a non-finite value (nan) at step 1"),
        (with_one("rewards", np.inf), "rewards has a non-finite value (inf) at step 1"),
        (with_one("rewards", np.float64(1e300)), "rewards has a non-finite value (inf) at step 1"),
        (with_one("actions", np.nan), "actions has a non-finite value"),
        (with_one("actions", 0.5), "actions has 0.5 at step 1, outside Box(10.0, 30.0"),
        (with_one("terminations", True), "it ends at step 1 of 3, and goes on"),
        (with_one("truncations", True), "it ends at step 1 of 3, and goes on"),
        ({"observations": np.zeros((3, 1), np.float32)}, "observations must have shape (4, 1), not (3, 1)"),
    ],
)
def test_a_fault_is_named_with_its_episode(changes, message):
    write("d", [dial_episode(0, 3), dial_episode(0, 3, **changes)])
    spec = EnvSpec(Dial.observation_space, Dial.action_space)
    with pytest.raises(ConfigError) as caught:
        list(episodes.DatasetRows(Dataset("d-v0"), spec, {}, strict=True))
    assert message in str(caught.value)


def test_untidy_arrays_give_the_rows_of_tidy_ones():
    tidy = dial_episode(0, 3, True, actions=np.full((3, 1), 30, np.float32))
    untidy = {
        "observations": [0, 1, 2, 3],
        "actions": [30.0, 30.00001, 45.0],
        "rewards": np.arange(3)[:, None],
        "terminations": [0.0, 0.0, 1.0],
        "truncations": [0, 0, 1],
    }
    digests = set()
    for name, episode in (("tidy", tidy), ("untidy", untidy)):
        write(name, [episode])
        spec = EnvSpec(Dial.observation_space, Dial.action_space)
        list(rounds := episodes.DatasetRows(Dataset(f"{name}-v0"), spec, {}, strict=False))
        digests.add(rounds.sha256.hexdigest())
    assert len(digests) == 1


def edited(**changes):
    path = Path("d-v0/data/metadata.json")
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v}))


def test_files_that_cannot_be_used(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("root").resolve()))
    with pytest.raises(ConfigError, match=r"Nothing is downloaded.*minari download mujoco/ant/expert-v0"):
        Dataset("mujoco/ant/expert-v0")
    with pytest.raises(ConfigError, match="If it has moved, give dataset=NEW_DIR"):
        Dataset("datasets/gone")
    with pytest.raises(ConfigError, match="is no Minari dataset"):
        Dataset(".")
    write("d", [dial_episode(0, 3)], gymnasium.make("Dial-v0"))
    spec = EnvSpec(Dial.observation_space, Dial.action_space)
    edited(total_steps=2, action_space=None)  # The space then comes from the registered env.
    with pytest.raises(ConfigError, match="does not hold the 2 steps"):
        list(episodes.DatasetRows(Dataset("d-v0/data"), spec, {}, True))
    Path("d-v0/data/main_data.hdf5").write_bytes(b"cut")
    with pytest.raises(ConfigError, match="cannot be read by Minari"):
        list(Dataset("d-v0"))
    edited(env_spec=json.dumps({"id": "Dial-v0", "entry_point": "os:mkdir", "kwargs": {"path": "ran"}}))
    with pytest.raises(ConfigError, match="would run code that its files name"):
        Dataset("d-v0")
    assert not Path("ran").exists()


def test_one_too_large_for_memory_is_refused_before_it_is_read():
    data = write("d", [dial_episode(0, 3)])
    edited(total_steps=10**12)
    assert "GiB of memory is free" in refusal(train, "run", *merged(*SMALL["bc"], *DIAL, data))


CLIPPED = ("+wrappers.clip._target_=gymnasium.wrappers.ClipReward", "+wrappers.clip.max_reward=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("env=mountain_car_continuous",), "another observation_space than the env: shape (3,) against (2,)"),
        (CLIPPED, "was recorded with no wrappers, and the env has the wrappers ClipReward"),
        slow(("agent=sac",), "SAC learns from its own steps"),
        slow(("agent=ppo", "dataset_share=0.5"), "needs a replay agent"),
        slow(("dataset=null",), "Give dataset=DIR"),
        slow(("dataset=null", "dataset_share=0.5"), "dataset_share needs a dataset"),
        slow(("dataset_share=2",), "dataset_share must be a number from 0 to 1"),
        slow(("dataset_share=0.0001",), "would fill none of a batch"),
        slow(("agent=bc", "dataset_share=0.5"), "BC learns from a dataset alone"),
        slow(("num_workers=2",), "num_workers has no effect"),
        slow(("agent.replay_ratio=2",), "agent.replay_ratio=2 has no effect"),
        slow(("buffer.capacity=5000",), "buffer.capacity=5000 has no effect"),
        slow((*team_probe("Shifts"),), "the env is a team"),
        slow(("agent=td3_bc", *LAMP, f"dataset={DATASETS / 'lamp-v0'}"), "Try agent=iql or agent=bc"),
    ],
)
def test_a_run_that_does_not_suit_its_dataset(overrides, message):
    base = "agent=iql", f"dataset={DATASETS / 'pendulum'}", "total_steps=1"
    assert message in refusal(train, "run", *merged(*base, *overrides))
    assert not Path("run/checkpoints").exists()


@pytest.mark.slow
def test_other_spaces_envs_and_wrappers_of_a_dataset_from_elsewhere():
    def message(name, *overrides, **keys):
        data = write(name, [dial_episode(0, 3)], **keys)
        return refusal(train, name, *merged(*SMALL["bc"], *DIAL, data, *overrides))

    assert "dtype float64 against float32" in message(
        "a", observation_space=spaces.Box(-np.inf, np.inf, (1,), float)
    )
    assert "bounds (low) [0.] against [10.]" in message("b", action_space=spaces.Box(0, 30, (1,)))
    assert "has other observations" in message("c", observation_space=spaces.Box(0, 9, (1,)))
    clipped = gymnasium.wrappers.ClipReward(gymnasium.make("Dial-v0"), max_reward=2)
    assert "the wrappers ClipReward, and the env has no wrappers" in message("d", env=clipped)
    assert "'max_reward': 2} of the wrapper ClipReward" in message("e", *CLIPPED, env=clipped)
    twin = gymnasium.make(gymnasium.envs.registration.EnvSpec("Twin-v3", Dial.__module__ + ":Dial"))
    assert "comes from Twin, and the env is Dial" in message("f", env=twin)
    counted = write("g", [dial_episode(0, 3)], gymnasium.wrappers.RecordEpisodeStatistics(clipped))
    for place, fine in enumerate(
        (("dataset=f-v0", "dataset_strict=false"), (counted, *CLIPPED, "+wrappers.clip.max_reward=2"))
    ):
        assert train(f"fine{place}", *SMALL["bc"], *DIAL, *fine, "total_steps=1")["status"] == "finished"


def test_a_resume_needs_the_same_data_and_its_checkpoint_holds_none():
    data = write("d", [dial_episode(0, 20_000)])
    train("run", *SMALL["bc"], *DIAL, data, "total_steps=8", "checkpoint.buffer=false")
    assert max(path.stat().st_size for path in Path("run/checkpoints").iterdir()) < 20_000 * 4
    Path("d-v0").rename("moved")
    write("d", [dial_episode(1, 20_000)])
    assert "has changed since this run read its 20,000 steps" in refusal(resume, "run", "total_steps=16")
    assert resume("run", "total_steps=16", "dataset=moved")["exact"]
