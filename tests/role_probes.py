"""Envs with an entry that only a critic should see. No torch here."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.probes import SPACES, Sampler
from tests.team_probes import Motley

VECTOR = spaces.Box(-5, 5, (3,), np.float32)
PICTURE = spaces.Box(0, 255, (8, 8, 1), np.uint8)
# `secret` is as wide as `own`, so a network that got the wrong one would not fail by its shape.
OBSERVATIONS = {
    "vectors": spaces.Dict(own=VECTOR, secret=VECTOR),
    "own_image": spaces.Dict(own=PICTURE, secret=VECTOR),
    "secret_image": spaces.Dict(own=VECTOR, secret=PICTURE),
    "images": spaces.Dict(own=spaces.Tuple([VECTOR, PICTURE]), secret=PICTURE),
    "masked": spaces.Dict(own=VECTOR, secret=VECTOR, action_mask=spaces.MultiBinary(3)),
    "nested": spaces.Dict(own=spaces.Dict(arm=VECTOR, mode=spaces.Discrete(3)), secret=SPACES["tuple"]),
    "blind": spaces.Dict(own=VECTOR),
}


def secretive(observations="vectors", actions="unit"):
    return Sampler(OBSERVATIONS[observations], actions)


def parallel_env(masks=None, actions="discrete", observations="vectors"):
    return Motley([OBSERVATIONS[observations]] * 2, [actions] * 2, masks)


def several(num_envs):
    """It resets within the step, so its rows have `final` fields."""
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    return gymnasium.vector.SyncVectorEnv([secretive] * num_envs, autoreset_mode=mode)


gymnasium.register("Secretive-v0", secretive, disable_env_checker=True)
