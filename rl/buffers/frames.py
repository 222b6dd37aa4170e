"""Frame stacks from single frames, so that the ring stores each frame once."""

import torch
from torch import Tensor

from rl.core.spec import FrameStack


def newest_frames(stacks: Tensor) -> Tensor:
    """The newest frame of each stack in rows [time, env, agent, frame, ...]."""
    return stacks[:, :, :, -1]


def earlier_frames(stacks: Tensor) -> Tensor:
    """The frames before the first row's newest, as rows of their own."""
    return stacks[0, :, :, :-1].movedim(2, 0)


def frame_ages(stack: FrameStack, firsts: Tensor) -> tuple[Tensor, Tensor]:
    """How many rows back each frame of a stack lies, and whether it is from this episode.

    `firsts` is [..., size - 1], from the stack's own row backwards. The results are [..., size].
    """
    since_start = (firsts.cumsum(-1) == 0).sum(-1, keepdim=True)
    ages = torch.arange(stack.size - 1, -1, -1, device=firsts.device)
    return ages.minimum(since_start), ages <= since_start
