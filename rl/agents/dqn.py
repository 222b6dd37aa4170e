"""Deep Q-learning (Mnih et al., 2015), with double Q-learning and a dueling head as settings.

For a batch of n-step transitions [batch, agent], where d is gamma^n, or 0 after a termination:

    a'   = argmax_a Q_target(s', a)         with `double`: argmax_a Q(s', a)
    y    = r + d Q_target(s', a')
    loss = mean(w huber(y - Q(s, a)))       w: the buffer's importance weights

Every `target_period` updates, Q_target moves the share `tau` of the way to Q.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.epsilon_greedy import EpsilonGreedy as EpsilonGreedy
from rl.agents.off_policy import ReplayAgent, UpdateSchedule
from rl.core.agent import Progress
from rl.core.changes import Key, plain_keys
from rl.core.checks import Count, Flag, Positive, PositiveShare, Share, Whole, checked, choice
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Transitions, Windows, detached
from rl.core.spec import EnvSpec
from rl.nets.memory import MemoryNet
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.nets.recurrent import (
    Recurrent,
    Remembered,
    idle_burn_in,
    memory_in,
    refuse_changes,
    sealed,
    with_windows,
)
from rl.nets.target import Target
from rl.ops import losses
from rl.ops.schedules import ramp
from rl.ops.windows import transitions, window_priorities


class DQN(ReplayAgent):
    """conf/agent/dqn.yaml explains the arguments."""

    policy: EpsilonGreedy
    policy_class = EpsilonGreedy
    trains_teams = True
    takes_lap = True

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        double: Flag = False,
        dueling: Flag = False,
        loss: Annotated[str, choice("huber", "mse")] = "huber",
        rollout_steps: Count = 4,
        replay_ratio: Positive = 0.25,
        learning_starts: Whole = 1000,
        batch_size: Count = 64,
        n_step: Count = 1,
        gamma: Share = 0.99,
        learning_rate: Positive = 5e-4,
        learning_rate_schedule: str = "constant",
        max_grad_norm: Positive | None = 10.0,
        target_period: Count = 250,
        tau: PositiveShare = 1.0,
        final_epsilon: Share = 0.05,
        exploration_fraction: Share = 0.1,
        normalize_observations: Flag = False,
        action_masks: bool = False,
        agent_id: Flag = True,
        memory: Whole = 0,
        sequence_length: Count = 16,
        burn_in: Whole = 4,
        memory_net: MemoryNet | None = None,
    ) -> None:
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        self.double_q, self.huber = double, loss == "huber"
        self.target_period, self.tau = target_period, tau
        self.final_epsilon, self.exploration_fraction = final_epsilon, exploration_fraction
        self.memory_size, self.memory_net, self.sequence_length = memory, memory_net, sequence_length

        self.policy = self.policy_class(
            spec, self.q_net(net), dueling, normalize_observations, action_masks, agent_id
        )
        if self.memory_size:
            if (recurrent := memory_in(self.policy.q)) is None:
                raise ConfigError("agent.memory needs a Recurrent in the Q-network. Call super().q_net(net).")
            self.needs = with_windows(self.needs, recurrent.cell, "q", sequence_length, burn_in)
            vars(self)["update"] = self.update_on_windows
        self.target = Target(self.policy.q)
        self.optimizer = Optimizer.of(self, ("policy",), learning_rate, learning_rate_schedule, max_grad_norm)

    def values_and_targets(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Q(s, a) and its target y. Each is [batch, agent]."""
        q = self.policy.q
        with torch.no_grad(), evaluation_mode(q):
            next_values = self.target(self.features(batch.next_observations, for_target=True))
            # Double Q-learning (van Hasselt et al., 2016): one network selects, the other evaluates.
            preferences = q(self.features(batch.next_observations)) if self.double_q else next_values
            choices = self.policy.best(preferences, batch.next_observations)
            targets = batch.rewards + batch.discounts * next_values.gather(-1, choices).squeeze(-1)
        return q(self.features(batch.observations)).gather(-1, batch.actions).squeeze(-1), targets

    def loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        """The loss and its metrics. Their `td_errors` [batch, agent] become the priorities."""
        values, targets = self.values_and_targets(batch)
        td_errors = targets - values
        loss = (batch.weights * (losses.huber(td_errors) if self.huber else td_errors.square())).mean()
        return loss, {"td_errors": td_errors, "q": values.detach().mean()}

    def update(self, batch: Transitions) -> tuple[Tensor | None, Tensors]:
        loss, metrics = self.loss(batch)
        metrics = detached({"critic_loss": loss, **metrics, "grad_norm": self.optimizer.minimize(loss)})
        return metrics.pop("td_errors", None), metrics

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        result = self.update(batch)
        if number % self.target_period == 0:
            self.update_targets()
        return result

    def update_targets(self) -> None:
        self.target.follow(self.tau)

    def explore(self, progress: Progress) -> Tensors:
        if self.replay.updates:
            self.policy.epsilon.fill_(
                ramp(1.0, self.final_epsilon, progress.after, self.exploration_fraction)
            )
        return {"epsilon": self.policy.epsilon}

    def q_net(self, net: Net) -> Net:
        """The factory of the Q-network, given the config's `net`."""
        recurrent = partial(Recurrent, net, size=self.memory_size, memory_net=self.memory_net)
        return recurrent if self.memory_size else net

    def features(self, observations: Tensors, for_target: bool = False) -> Any:
        """The input of the Q-network or of its target. With memory, each reads its own recurrent state."""
        if self.memory_size:
            refuse_changes(observations)
            return Remembered(observations["memory.target" if for_target else "memory"])
        return self.policy.encoder(observations)

    def remembered(self, windows: Windows) -> Windows:
        """The windows after their burn-in, with both networks' recurrent states added as fields."""
        online, target, burn_in = memory_in(self.policy.q), memory_in(self.target), self.needs.burn_in
        if online is None or target is None:
            return windows
        fields = online.replayed(windows, self.policy.encoder, burn_in)
        with torch.no_grad(), self.while_bootstrapping():
            fields |= {
                f"{n}.target": f for n, f in target.replayed(windows, self.policy.encoder, burn_in).items()
            }
        windows = windows.since(burn_in)
        return windows._replace(
            observations={n: f for n, f in windows.observations.items() if n != "carry.q"} | fields
        )

    def while_bootstrapping(self) -> AbstractContextManager[Any]:
        """A context around the passes that compute targets. Rainbow turns its noise on in it."""
        return nullcontext()

    def update_on_windows(self, windows: Windows) -> tuple[Tensor | None, Tensors]:
        """Replaces `update` with memory: replays the recurrent states, then updates on the windows' steps."""
        windows, needs = self.remembered(windows), self.needs
        batch = transitions(windows, needs.n_step, needs.gamma)
        for fields in (batch.observations, batch.next_observations):
            sealed(fields)
        td_errors, metrics = type(self).update(self, batch)
        valid = windows.valid[: needs.window]
        if td_errors is None:
            return None, metrics
        return window_priorities(td_errors.reshape(valid.shape), valid), metrics

    def changeable_keys(self) -> dict[str, Key]:
        keys = plain_keys("target_period", "tau", "final_epsilon", "exploration_fraction")
        return super().changeable_keys() | keys | {"double": Key([(self, "double_q")])}

    def idle_keys(self) -> dict[str, str]:
        idle = {"exploration_fraction": "with agent.final_epsilon=1"} if self.final_epsilon == 1 else {}
        if not self.memory_size:
            windowed = ["burn_in"] if self.needs.window else ["burn_in", "sequence_length"]
            idle |= dict.fromkeys(windowed, "with agent.memory=0")
        return idle | idle_burn_in(self.needs)

    def use_lap(self) -> None:
        super().use_lap()
        if not self.huber:
            raise ConfigError("buffer=lap needs the Huber loss. Set agent.loss=huber, or use buffer=per.")
