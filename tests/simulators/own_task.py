"""A user's own mjlab task: Go1 with short episodes, frequent pushes, a history, a delay and a filter."""

import torch
from mjlab.managers.observation_manager import ObservationTermCfg
from mjlab.managers.recorder_manager import RecorderTerm, RecorderTermCfg
from mjlab.tasks import registry

GO1 = "Mjlab-Velocity-Flat-Unitree-Go1"


class SmoothHeight:
    """Each call moves it, so a second call in a step would show."""

    def __init__(self, cfg, env):
        self.value = torch.zeros(env.num_envs, 1, device=env.device)

    def reset(self, env_ids):
        self.value[env_ids] = 0

    def __call__(self, env):
        self.value = 0.5 * self.value + env.scene["robot"].data.root_link_pos_w[:, 2:]
        return self.value


class LastChoices(RecorderTerm):
    """Keeps the observation and the action of each episode's last step."""

    def record_pre_reset(self, env_ids):
        env = self._env
        pair = torch.cat([env.obs_buf["actor"][env_ids], env.action_manager.action[env_ids]], 1)
        env.recorded = [*getattr(env, "recorded", ()), *pair]


def config():
    cfg = registry.load_env_cfg(GO1)
    cfg.episode_length_s = 0.2
    cfg.events["push_robot"].interval_range_s = (0.03, 0.07)
    cfg.recorders = {"last": RecorderTermCfg(func=LastChoices)}
    actor = cfg.observations["actor"]
    actor.enable_corruption, actor.history_length = False, 3  # Noise would be drawn in another order.
    actor.terms["joint_vel"].delay_min_lag = actor.terms["joint_vel"].delay_max_lag = 2
    cfg.observations["height"] = type(actor)({"smooth": ObservationTermCfg(func=SmoothHeight)})
    return cfg


runner = registry.load_rl_cfg(GO1)
runner.obs_groups, runner.clip_actions = {"actor": ("actor",), "critic": ("critic", "height")}, 1.5
registry.register_mjlab_task("Own-Go1", config(), config(), runner)
