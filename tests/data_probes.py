"""Envs for the tests of datasets, and a way to write a dataset by hand through Minari."""

import os
import warnings

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rl


class Lamp(gymnasium.Env):
    """The image is red, green or blue, and the action of that number pays 1. `count` ends it at 5."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        count=spaces.Discrete(6),
        noise=spaces.Box(-1, 1, (2,), np.float64),
    )
    action_space = spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._shown(), {}

    def step(self, action):
        reward, self.count = float(action == self.colour + 1), self.count + 1
        return self._shown(), reward, self.count == 5, False, {"cost": self.count / 2, "text": "on"}

    def _shown(self):
        self.colour, image = int(self.np_random.integers(3)), np.zeros((32, 32, 3), np.uint8)
        image[..., self.colour] = 200
        image[0, 0] = self.np_random.integers(256, size=3)  # JPEG would blur this.
        return {"image": image, "count": self.count, "noise": self.np_random.uniform(-1, 1, 2)}


class Dial(gymnasium.Env):
    """It shows the step's number. Its actions lie from 10 to 30, and an episode is cut off after four."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(10, 30, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, np.float32), -1.0, False, self.count == 4, {}


class Doors(gymnasium.Env):
    """Each part of the action has one door shut, and walking into it raises. `key` names a further entry."""

    def __init__(self, parts=False, key="level"):
        self.key, self.counts = key, [3, 2] if parts else [3]
        self.action_space = (
            spaces.MultiDiscrete([3, 2], start=[1, 1]) if parts else spaces.Discrete(3, start=1)
        )
        mask = spaces.MultiBinary(sum(self.counts))
        self.observation_space = spaces.Dict({"action_mask": mask, key: spaces.Discrete(1)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._shown(), {}

    def step(self, action):
        assert self.action_space.contains(action) and (action != self.shut + 1).all()
        self.count += 1
        return self._shown(), 0.0, False, self.count == 60, {}

    def _shown(self):
        self.shut = self.np_random.integers(self.counts)
        mask = np.concatenate([np.arange(n) != shut for n, shut in zip(self.counts, self.shut, strict=True)])
        return {"action_mask": mask.astype(np.int8), self.key: 0}


for kind in (Lamp, Dial, Doors):
    gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}")

LAMP, DIAL, DOORS = (("env=gym", f"env.id={__name__}:{name}-v0") for name in ("Lamp", "Dial", "Doors"))


class Batches(rl.Callback):
    def on_start(self, run):
        self.batch, _ = run.buffer.sample()


def dial_episode(start, length, terminated=False, **changes):
    """Observations count up from `start`. Each step's reward is its observation, and its action 15."""
    observations = np.arange(start, start + length + 1, dtype=np.float32)[:, None]
    fields = {
        "observations": observations,
        "actions": np.full((length, 1), 15, np.float32),
        "rewards": observations[:-1, 0].astype(np.float64),
        "terminations": (np.arange(length) == length - 1) & terminated,
        "truncations": np.zeros(length, bool),
    }
    return fields | changes


def write(name, episodes, env=None, **keys):
    """Minari's own writer, with the working folder as its root. Returns the override that names it."""
    if env is None:
        keys = {"observation_space": Dial.observation_space, "action_space": Dial.action_space} | keys
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MINARI_DATASETS_PATH", os.getcwd())
        minari.create_dataset_from_buffers(f"{name}-v0", [EpisodeBuffer(**e) for e in episodes], env, **keys)
    return f"dataset={name}-v0"
