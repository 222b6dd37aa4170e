"""Networks, agents and callbacks as researchers write them."""

import math
import random

import torch
from torch import nn

import rl
from rl.agents.dqn import DQN, EpsilonGreedy
from rl.agents.on_policy import StochasticPolicy
from rl.agents.ppo import PPO
from rl.agents.sac import SAC


def named(key, value):
    return f"++{key}._target_={value.__module__}.{value.__qualname__}"


class Plain(nn.Sequential):
    def __init__(self, inputs, outputs, width=16, dropout=0.0, batch_norm=False):
        norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        super().__init__(nn.Linear(inputs, width), norm, nn.ReLU(), nn.Dropout(dropout))
        self.append(nn.Linear(width, outputs))


class Tolerant(Plain):
    def __init__(self, inputs, outputs, **ignored):
        super().__init__(inputs, outputs)


def function(inputs, outputs, width=8):
    return nn.Sequential(nn.LazyLinear(width), nn.Tanh(), nn.Linear(width, outputs))


class TwoAxes(nn.Module):
    """It is right only for [batch, inputs], and overwrites what it is given."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer = nn.Linear(2 * inputs, outputs)

    def forward(self, x):
        x *= 0.5
        return self.layer(torch.cat([x, x.softmax(1)], 1).view(len(x), -1))


class Fourier(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(8, outputs)
        self.frequencies = torch.randn(inputs, 8)

    def forward(self, x):
        return super().forward((x @ self.frequencies).sin())


class InAList(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers, self.last = [nn.Linear(inputs, 4)], nn.Linear(4, outputs)

    def forward(self, x):
        return self.last(self.layers[0](x))


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


class Pair(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


def fixed_inputs(inputs, outputs):
    return nn.Linear(17, outputs)


def fixed_outputs(inputs, outputs):
    return nn.Linear(inputs, 17)


def no_module(inputs, outputs):
    return torch.tanh


class WithHead(PPO):
    def __init__(self, goal=3.0, **kwargs):
        super().__init__(**kwargs)
        self.goal, self.scale = goal, nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + (self.scale - self.goal).square(), metrics | {"scale": self.scale}


class CriticWithHead(SAC):
    def __init__(self, spec, net, **kwargs):
        super().__init__(spec, net, **kwargs)
        self.scale = nn.Parameter(torch.zeros(()))

    def critic_loss(self, batch, noise):
        loss, metrics = super().critic_loss(batch, noise)
        return loss + (self.scale - 3).square(), metrics | {"scale": self.scale}


class WithTorchOptimizer(PPO):
    """A reward model with an optimiser and a scheduler of its own, and a counter."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.model, self.rounds = nn.Linear(3, 1), 0
        self.own = torch.optim.Adam(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.own, 0.9)

    def learn(self, buffer, progress):
        self.rounds += 1
        rows = buffer.rollout
        errors = (self.model(rows["observation"]).squeeze(-1) - rows["rewards"]).square()
        self.own.zero_grad()
        errors.mean().backward()
        self.own.step()
        self.scheduler.step()
        buffer.rollout = rows | {"rewards": rows["rewards"] + errors.detach() / self.rounds * random.random()}
        return super().learn(buffer, progress) | {"model_loss": errors.mean()}


class Unowned(PPO):
    def learn(self, buffer, progress):
        self.late = nn.Parameter(torch.zeros(()))
        return super().learn(buffer, progress)


class Diagnosing(PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss, metrics | {"empty_mean": batch["returns"][:0].mean(), "ratio": math.inf}


class NaNLoss(PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + math.nan, metrics  # Its gradient is finite.


def _doubled(policy, rows):
    return {"doubled": 2 * rows["observation"][..., 0]}


class AnnotatedGreedy(EpsilonGreedy):
    annotations = _doubled


class AnnotatedStochastic(StochasticPolicy):
    def annotations(self, rows):
        return super().annotations(rows) | _doubled(self, rows)


class OpenDQN(DQN):
    """For an env whose observation starts with the time, which its info repeats."""

    policy_class, info_keys = AnnotatedGreedy, ("time",)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        now, later = batch.observations, batch.next_observations
        return loss, metrics | {
            "annotation_error": (now["doubled"] - 2 * now["observation"][..., 0]).abs().max(),
            "info_error": (later["info.time"] - later["observation"][..., 0]).abs().max(),
            "time": later["info.time"].mean(),
        }


class OpenPPO(PPO):
    policy_class, info_keys = AnnotatedStochastic, ("time",)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        times, valid = batch["features"][..., 0], batch["valid"]
        return loss, metrics | {
            "annotation_error": (batch["doubled"] - 2 * times).abs().max(),
            "info_error": (batch["next.info.time"] - (times + 1) * valid).abs().max(),
            "time": batch["next.info.time"].mean(),
        }


class Leveller(rl.Callback):
    """It changes the envs and the agent, by a count and a draw that a resume must get back."""

    def __init__(self, factor=1.0):
        self.factor, self.rounds, self.evaluations = factor, 0, 0

    def on_start(self, run):
        run.call_envs("set_level", -1)

    def on_round(self, run):
        self.rounds += 1
        before = run.call_envs("set_level", self.factor * self.rounds)
        run.agent.entropy_coef = random.random() / (1 + self.evaluations)
        run.log({"own/rounds": self.rounds, "own/envs": len(before), "own/before": before[-1]})

    def on_evaluation(self, run, scores):
        self.evaluations += 1
        run.log({"own/heard": scores["eval/return"], "own/evaluations": self.evaluations})

    def on_end(self, run):
        (run.folder / "rounds.txt").write_text(str(self.rounds))


class SavingLeveller(Leveller):
    def state_dict(self):
        return {"counts": (self.rounds, self.evaluations)}

    def load_state_dict(self, state):
        self.rounds, self.evaluations = state["counts"]


class Raising(rl.Callback):
    def __init__(self, hook="on_round"):
        def fail(run, *scores):
            if hook == "on_start" or run.env_steps >= 128:
                raise KeyError("my mistake")

        setattr(self, hook, fail)


class Stopping(rl.Callback):
    def on_round(self, run):
        if run.env_steps >= 128:
            run.stop()
