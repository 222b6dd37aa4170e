"""Envs and wrappers as a researcher would write them, whose true scores are known."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

from tests.probes import Clock


class Errands(Clock):
    """Pays 1 a step. Episodes of odd length succeed, and only those have a cost, which is their length.

    Every other info says the opposite, so that reading the wrong step shows.
    """

    def __init__(self, lengths=(2, 3), ending="terminated", actions="unit", cost=None):
        super().__init__(ending=ending, actions=actions)
        self.lengths, self.cost = lengths, cost

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.length = int(self.np_random.choice(self.lengths))
        return observation, {"is_success": 9, "cost": -100.0}

    def step(self, action):
        *result, _ = super().step(action)
        if self.time < self.length:
            return *result, {"is_success": 9, "cost": -100.0}
        info = {"is_success": self.length % 2 == 1, "deep": {"twice": 2 * self.length}}
        return *result, info | ({"cost": self.cost or self.length} if info["is_success"] else {})


class Affine(gymnasium.RewardWrapper):
    def __init__(self, env, times=1, plus=0):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return reward * self.times + self.plus


class OwnNormalizer(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.var, self.count = 0.0, 1.0, 0

    def observation(self, observation):
        self.count += 1
        self.mean += (float(observation[0]) - self.mean) / self.count
        return observation - self.mean


def normalized(**kwargs):
    return gymnasium.wrappers.NormalizeObservation(Clock(**kwargs))


class Panel(gymnasium.Env):
    """One step. Each of two lamps asks for its own lever, switches and dial."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(
        lever=spaces.Discrete(3, start=-1),
        rest=spaces.Tuple([spaces.Box(2, 6, (1,), np.float32), spaces.MultiBinary(2)]),
    )
    BEST = ((-1, 3.0, [0, 1]), (1, 5.0, [1, 1]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lamp = int(self.np_random.integers(2))
        return self.lamp, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        (lever, dial, switches), (turned, flipped) = self.BEST[self.lamp], action["rest"]
        miss = int(action["lever"] != lever) + abs(turned[0] - dial) + np.sum(flipped != switches)
        return self.lamp, -float(miss), True, False, {}


class Race(ParallelEnv):
    """The hare succeeds and leaves after two steps. The tortoise times out after four."""

    metadata, possible_agents = {"name": "race"}, ("hare", "tortoise")

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.time += 1
        won = {agent: agent == "hare" and self.time == 2 for agent in actions}
        self.agents = [agent for agent in actions if not won[agent] and self.time < 4]
        infos = {
            agent: {"is_success": won[agent], "stats": {"time": np.array([self.time])}} for agent in actions
        }
        zeros = dict.fromkeys(actions, 0)
        return zeros, zeros, won, dict.fromkeys(actions, self.time == 4), infos


class Lives(gymnasium.Wrapper):
    """Ends an episode every two steps, and resets the env only when its game is over."""

    over, observation = True, None

    def reset(self, **kwargs):
        return (
            self.env.reset(**kwargs)
            if self.over or kwargs.get("seed") is not None
            else (self.observation, {})
        )

    def step(self, action):
        self.observation, reward, self.over, truncated, info = self.env.step(action)
        return self.observation, reward, self.over or self.observation[0] % 2 == 0, truncated, info


class Levels(gymnasium.Wrapper):
    """Saves its own state, and knows nothing of the env's."""

    level = 0

    def step(self, action):
        self.level += 1
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.level / 100, *rest

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def vector(num_envs, mode="NextStep", **kwargs):
    return SyncVectorEnv([lambda: Errands(**kwargs)] * num_envs, autoreset_mode=mode)


class NativeClocks(gymnasium.vector.VectorEnv):
    """Batched in NumPy. It resets within the step, reuses its array, and may show no last observation."""

    def __init__(self, num_envs, states_mode=True, shows_last=True, seeded=True):
        self.num_envs, self.shows_last, self.seeded = num_envs, shows_last, seeded
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if states_mode else {}
        self.single_observation_space = spaces.Box(0, np.inf, (2,), np.float32)
        self.single_action_space = spaces.Discrete(2)
        self.shown = np.zeros((num_envs, 2), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown[:, 0] = 0
        self.shown[:, 1] = (self.np_random if self.seeded else np.random.default_rng()).random(self.num_envs)
        return self.shown, {}

    def step(self, actions):
        self.shown[:, 0] += 1
        over, last = self.shown[:, 0] >= 3, self.shown.copy()
        self.shown[over, 0] = 0
        infos = {"final_obs": last, "_final_obs": over} if self.shows_last else {}
        return self.shown, actions.astype(float), np.zeros_like(over), over, infos


class Reusing(NativeClocks):
    """Autoreset is disabled. Sub-env i pays 1 after 2 + i steps, in arrays that its reset clears."""

    def __init__(self, num_envs, obeys_mask=True):
        super().__init__(num_envs)
        self.metadata, self.obeys_mask = {"autoreset_mode": AutoresetMode.DISABLED}, obeys_mask
        self.paid = np.zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        chosen = options["reset_mask"] if options and self.obeys_mask else slice(None)
        self.shown[chosen] = self.paid[chosen] = 0
        return self.shown, {}

    def step(self, actions):
        self.shown += 1
        self.paid[:] = over = self.shown[:, 0] >= 2 + np.arange(self.num_envs)
        return self.shown, self.paid, over, np.zeros_like(over), {"is_success": self.paid}


class SavedClocks(NativeClocks):
    def state_dict(self):
        return {"shown": self.shown.copy()}

    def load_state_dict(self, state):
        self.shown[:] = state["shown"]


for made in (Errands, Panel, normalized):
    gymnasium.register(f"{made.__name__}-v0", f"{__name__}:{made.__name__}")
OWN = __name__


def own_env(name, **kwargs):
    return ("env=gym", f"env.id={OWN}:{name}-v0", *(f"+env.kwargs.{k}={v}" for k, v in kwargs.items()))


def own_vector(name, **keys):
    given = (f"+env.{key}={value}" for key, value in keys.items())
    return (
        f"--config-dir={Path(__file__).parent}",
        "vec=external",
        "env=any",
        f"env._target_={OWN}.{name}",
        *given,
    )
