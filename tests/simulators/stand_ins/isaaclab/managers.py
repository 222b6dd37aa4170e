import torch

from isaaclab.utils import CircularBuffer


class ObservationManager:
    """The critic also sees the episode's clock. The group `history` moves only with `update_history`."""

    def __init__(self, env):
        self._env, self._buffers = env, {"history": {"position": CircularBuffer(len(env.position))}}

    def reset(self, env_ids):
        self._buffers["history"]["position"].reset(env_ids)

    def compute(self, update_history=False):
        position, history = self._env.position, self._buffers["history"]["position"]
        if update_history:
            history.append(position)
        critic = torch.cat([position, self._env.episode_length_buf[:, None]], 1)
        return {"policy": position.clone(), "critic": critic, "history": history.buffer.clone()}
