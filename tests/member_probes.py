"""Code as users write it, with no thought of batches."""

import os
import random
import signal
import sys

import numpy as np
import torch
from torch import nn

import rl
from rl.agents.ppo import PPO
from rl.agents.sac import SAC

BONUS = {"scale": 0.0}


class Normalised(nn.Sequential):
    def __init__(self, inputs, outputs, hidden):
        first, last = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
        super().__init__(first, nn.LayerNorm(hidden), nn.Dropout(0.2), nn.GELU(), last)


class Drawing(rl.Callback):
    def on_round(self, run):
        run.log({"my/torch": torch.rand(()), "my/numpy": np.random.rand(), "my/python": random.random()})


class Ending(rl.Callback):
    """Ends the run whose `seed` is 1."""

    def __init__(self, seed, how, at=100):
        self.how, self.at = how if seed == 1 else None, at

    def on_round(self, run):
        if run.env_steps < self.at:
            return
        if self.how == "stop":
            run.stop()
        elif self.how == "raise":
            raise KeyError("my fault")
        elif self.how == "exit":
            sys.exit("my exit")
        elif self.how == "diverge":
            for parameter in run.agent.parameters():
                parameter.data.fill_(torch.nan)
        elif self.how in ("SIGKILL", "SIGTERM") and not (mark := run.folder / "signalled").exists():
            mark.touch()
            os.kill(os.getpid(), getattr(signal, self.how))


class Prints(rl.Callback):
    def on_start(self, run):
        sys.stdout = (run.folder / "out.txt").open("a")

    def on_round(self, run):
        print(run.folder.name, flush=True)

    def on_end(self, run):
        sys.stdout.close()


class SetsGlobals(rl.Callback):
    def __init__(self, rate):
        self.rate = rate

    def on_start(self, run):
        BONUS["scale"], ReadsGlobals.weight = 0.0, 0.0

    def on_round(self, run):
        BONUS["scale"] += self.rate
        ReadsGlobals.weight = 2 * self.rate


class ReadsGlobals(PPO):
    weight = 0.0

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        size = sum(parameter.square().mean() for parameter in self.policy.parameters())
        return loss + (BONUS["scale"] + self.weight) * size, metrics


class ReadsItsLoss(PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss if loss.item() < 1e9 else loss / 2, metrics


class Resamples(SAC):
    def critic_loss(self, batch, noise):
        chosen = torch.multinomial(batch.rewards[:, 0].abs() + 1, 1)
        return super().critic_loss(batch, noise * (1 + chosen / 10))
