"""rsl_rl's PPO with its usual settings, and the overrides that give Manyfold the same work."""

import contextlib
import io
import math
from typing import Any, NamedTuple

import torch
from rsl_rl.runners import OnPolicyRunner

EPOCHS, MINIBATCHES = 5, 4


class Work(NamedTuple):
    num_envs: int
    actor_key: str
    critic_key: str
    rollout_steps: int = 24
    hidden: tuple[int, ...] = (512, 256, 128)
    normalize: bool = True
    deviation: float = 1.0  # Of the actions, at the start.

    @property
    def round_steps(self) -> int:
        return self.num_envs * self.rollout_steps

    def overrides(self) -> list[str]:
        return [
            "tuned=legged/ppo",
            f"vec.num_envs={self.num_envs}",
            f"agent.actor_keys=[{self.actor_key}]",
            f"agent.critic_keys=[{self.critic_key}]",
            f"agent.rollout_steps={self.rollout_steps}",
            f"net.hidden=[{','.join(map(str, self.hidden))}]",
            f"agent.normalize_observations={self.normalize}",
            f"agent.log_std_init={math.log(self.deviation)}",
        ]


def runner(env: Any, work: Work, seed: int, compiled: bool = False) -> OnPolicyRunner:
    """On one thread, as Manyfold is. It has no log folder, so it keeps no statistics and saves nothing."""
    model = {"class_name": "MLPModel", "hidden_dims": work.hidden, "activation": "elu"}
    model["obs_normalization"] = work.normalize
    gaussian = {"class_name": "GaussianDistribution", "init_std": work.deviation}
    settings = {
        "num_steps_per_env": work.rollout_steps,
        "obs_groups": {"actor": [work.actor_key], "critic": [work.critic_key]},
        "actor": model | {"distribution_cfg": gaussian},
        "critic": model,
        # The other keys' defaults are the values of the preset.
        "algorithm": {"class_name": "PPO", "num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES},
        "torch_compile_mode": "default" if compiled else None,
    }
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    with contextlib.redirect_stdout(io.StringIO()):
        return OnPolicyRunner(env, settings)
