"""Envs with an entry that only a critic should see. No torch here."""

import copy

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
}


def _space(observations, without):
    parts = OBSERVATIONS[observations].items()
    return spaces.Dict({key: copy.deepcopy(part) for key, part in parts if key != without})


def _shown(observation, halved, without):
    return {key: part // 2 if key == halved else part for key, part in observation.items() if key != without}


def secretive(observations="vectors", actions="unit", halved=None, without=None):
    """Envs that differ only in `halved` or `without` agree in their other entries, rewards and ends."""
    env = Sampler(_space(observations, None), actions)
    shown = _space(observations, without)
    return gymnasium.wrappers.TransformObservation(env, lambda each: _shown(each, halved, without), shown)


class SecretiveTeam(Motley):
    """Two agents that each see what `secretive` shows."""

    def __init__(self, observations="vectors", actions="discrete", halved=None, without=None, masks=None):
        super().__init__([_space(observations, without)] * 2, [actions] * 2, masks)
        self.seen, self.changes = dict.fromkeys(self.seen, _space(observations, None)), (halved, without)

    def _observed(self):
        observations, infos = super()._observed()
        return {agent: _shown(own, *self.changes) for agent, own in observations.items()}, infos


parallel_env = SecretiveTeam
gymnasium.register("Secretive-v0", secretive, disable_env_checker=True)
