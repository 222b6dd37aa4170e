import torch


class CircularBuffer:
    """The last two frames. After a reset, the next frame fills it."""

    def __init__(self, count):
        self.buffer, self._is_empty = torch.zeros(count, 2), torch.ones(count, dtype=torch.bool)

    def reset(self, batch_ids):
        self._is_empty[batch_ids] = True

    def append(self, frame):
        self.buffer.copy_(torch.cat([self.buffer[:, 1:], frame], 1).where(~self._is_empty[:, None], frame))
        self._is_empty[:] = False
