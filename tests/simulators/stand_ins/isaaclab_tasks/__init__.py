from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium


@dataclass
class Term:
    weight: float = 1.0


@dataclass
class EnvCfg:
    scene: object = field(default_factory=lambda: SimpleNamespace(num_envs=4096))
    sim: object = field(default_factory=lambda: SimpleNamespace(device="cuda:0"))
    rewards: dict = field(default_factory=lambda: {"distance": Term()})
    seed: int | None = None
    episode_length_s: float = 2.0
    is_finite_horizon: bool = False
    compute_final_obs: bool = False
    rough: bool = False
    action_space: object = None


def _register(name, kind, env_cfg=EnvCfg, **runner):
    kwargs = {"env_cfg_entry_point": env_cfg}
    kwargs |= {"rsl_rl_cfg_entry_point": lambda: SimpleNamespace(**runner)} if runner else {}
    gymnasium.register(name, f"isaaclab.envs:{kind}", disable_env_checker=True, kwargs=kwargs)


_register("Isaac-Point", "ManagerBasedRLEnv", obs_groups=object(), clip_actions=None)  # Left as MISSING.
_register(
    "Isaac-Point-Clipped",
    "ManagerBasedRLEnv",
    obs_groups={"actor": ["policy"], "critic": ["policy", "critic"]},
    clip_actions=2.0,
)
_register("Isaac-Velocity-Flat-UnitreeGo2", "ManagerBasedRLEnv")  # As in the manual.
_register("Isaac-Point-Direct", "DirectRLEnv")
_register("Isaac-Buttons", "DirectRLEnv", lambda: EnvCfg(action_space=gymnasium.spaces.Discrete(2)))
_register("Isaac-Handover", "DirectMARLEnv", lambda: SimpleNamespace(possible_agents=["left", "right"]))
