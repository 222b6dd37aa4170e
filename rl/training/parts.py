"""The objects that `train.py` builds for a run."""

from dataclasses import dataclass, field

import torch

from rl.compile.accelerator import Accelerator
from rl.core.agent import Agent, Buffer
from rl.core.callback import Callback
from rl.loggers import Logger
from rl.state.attributes import Changes
from rl.training.collector import Source
from rl.training.evaluator import Evaluator
from rl.training.schedules import Schedules


@dataclass(frozen=True)
class Parts:
    device: torch.device
    source: Source
    agent: Agent
    buffer: Buffer
    evaluator: Evaluator
    accelerator: Accelerator
    logger: Logger
    callbacks: dict[str, Callback]
    schedules: Schedules | None = None
    inherited: Changes = field(default_factory=dict)  # The agent's attributes that `init_from` has set.
