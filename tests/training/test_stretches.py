"""A stretch of one-step rounds gives the bits of the loop's ordinary rounds."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rl
from rl.agents.sac import SAC
from rl.core.errors import TrainingError
from rl.training.stretches import Stretches
from rl.vec.host import HostEnvs
from tests.commands import probe, refusal, resume, rows, slow, summary, train
from tests.probes import UNIT
from tests.rollouts import CPU

SMALL = (
    *("env=gym", "env.id=Pendulum-v1", "+env.kwargs.max_episode_steps=37", "vec.num_envs=1", "agent=sac"),
    *("net.hidden=[16]", "agent.batch_size=16", "agent.learning_starts=20", "buffer.capacity=200"),
    *("compile=true", "total_steps=400", "log.every=50", "eval.every=130", "eval.max_steps=5"),
)


class Annealed(SAC):
    """Its loss reads two counters that change in every round."""

    def actor_loss(self, batch, noise):
        loss, metrics = super().actor_loss(batch, noise)
        return loss + metrics["entropy"] * (self.replay.updates / 400), metrics


class LateStart(SAC):
    """It reads a counter that stands still at first, and takes another branch later."""

    def update_targets(self):
        if self.replay.updates % 90 < 80:
            super().update_targets()


class Smoothed(nn.Module):
    """Keeps a statistic in a plain tensor, which its target follows in each round."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer, self.mean = nn.Linear(inputs, outputs), torch.zeros(inputs)

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.detach().flatten(0, -2).mean(0), 0.1)
        return self.layer(inputs - self.mean)


class Meddler(rl.Callback):
    def on_evaluation(self, run, row):
        run.agent.policy.warming_up.fill_(True)


@pytest.fixture
def stretched(monkeypatch):
    """The env steps of each stretch."""
    steps, take = [], Stretches.take

    def counted(self):
        before = self._run.tracker.env_steps
        try:
            return take(self)
        finally:
            steps.append(self._run.tracker.env_steps - before)

    monkeypatch.setattr(Stretches, "take", counted)
    return steps


def results(folder):
    timeless = [
        {k: v for k, v in row.items() if "seconds" not in k and "time/" not in k} for row in rows(folder)
    ]
    return summary(folder)["weights_sha256"], timeless


@pytest.mark.parametrize(
    ("overrides", "has_stretches"),
    [
        (("agent.learning_rate_schedule=linear",), True),
        slow(("agent=td3", "vec=subproc", "vec.num_envs=3", "agent.n_step=3"), True),
        slow(("agent=droq", "agent.replay_ratio=0.4"), True),
        slow(("agent=crossq", "critic_net.hidden=[16]", "agent.replay_ratio=2"), True),
        slow((f"agent._target_={__name__}.Annealed",), True),
        slow((f"agent._target_={__name__}.LateStart",), True),
        slow((f"+callbacks.meddler._target_={__name__}.Meddler",), True),
        slow((f"net._target_={__name__}.Smoothed", "~net.hidden"), False),
        slow(("agent.normalize_observations=true",), False),
        slow(("buffer=per",), False),
    ],
)
def test_stretches_change_no_result(overrides, has_stretches, stretched, monkeypatch):
    settings = [each for each in SMALL if f"~{each.partition('=')[0]}" not in overrides]
    settings += [each for each in overrides if not each.startswith("~")]
    train("stretched", *settings)
    assert sum(stretched) > 250 if has_stretches else not sum(stretched)
    monkeypatch.setattr(Stretches, "take", lambda self: False)
    train("ordinary", *settings)
    assert results("stretched") == results("ordinary")


@pytest.mark.slow
def test_a_run_with_stretches_resumes_exactly(stretched):
    whole = train("whole", *SMALL)
    train("cut", *SMALL, "total_steps=177")
    assert resume("cut", "total_steps=400")["weights_sha256"] == whole["weights_sha256"]
    assert sum(stretched) > 500


@pytest.mark.slow
def test_a_stretch_names_the_step_of_a_non_finite_reward(stretched):
    env = (*probe("Faulty", fault="nan_reward", at=90), "vec=subproc")
    settings = [each for each in SMALL if "max_episode_steps" not in each]
    assert "non-finite reward (nan) at vector step 90" in refusal(train, "run", *settings, *env)
    assert stretched[-1] > 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_views_of_a_step_hold_what_its_copies_do(dtype):
    class Scripted(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), dtype), UNIT
        time = 0

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, dtype), {}

        def step(self, action):
            self.time += 1
            reward = 1e39 if self.time == 100 else self.time / 3  # It is infinite in float32.
            info = {"is_success": True} if self.time % 21 == 0 else {}
            return np.full(2, reward % 7, dtype), reward, self.time % 7 == 0, self.time % 11 == 0, info

    viewed, copied = both = [HostEnvs(Scripted, CPU, "sync", 2) for _ in range(2)]
    actions, views = np.zeros((2, 1, 1), np.float32), 0
    for envs in both:
        envs.reset([0, 1])
    while viewed.call("get_wrapper_attr", "time")[0] < 99:
        found, wanted = viewed.step_views(actions), copied.step_arrays(actions)
        assert list(found) == list(wanted) and viewed.outcomes == copied.outcomes
        assert all(np.array_equal(found[name].astype(field.dtype), field) for name, field in wanted.items())
        views += found["rewards"].dtype == np.float64
    assert views > 30
    with pytest.raises(TrainingError, match=r"non-finite reward \(inf\)"), np.errstate(over="ignore"):
        for _ in range(2):
            viewed.step_views(actions)
