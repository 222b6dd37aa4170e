"""Deep Q-learning (Mnih et al., 2015), with double Q-learning and a dueling head as settings."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.epsilon_greedy import EpsilonGreedy as EpsilonGreedy
from rl.agents.off_policy import ReplayAgent, UpdateSchedule
from rl.core import checks
from rl.core.agent import Progress
from rl.core.changes import Key
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Transitions, Windows, detached
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.nets.recurrent import Recurrent, Remembered, memory_in, refuse_changes, sealed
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

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        double: bool = False,
        dueling: bool = False,
        loss: str = "huber",
        rollout_steps: int = 4,
        replay_ratio: float = 0.25,
        learning_starts: int = 1000,
        batch_size: int = 64,
        n_step: int = 1,
        gamma: float = 0.99,
        learning_rate: float = 5e-4,
        learning_rate_schedule: str = "constant",
        max_grad_norm: float | None = 10.0,
        target_period: int = 250,
        tau: float = 1.0,
        final_epsilon: float = 0.05,
        exploration_fraction: float = 0.1,
        normalize_observations: bool = False,
        action_masks: bool = False,
        agent_id: bool = True,
        memory: int = 0,
        sequence_length: int = 16,
        burn_in: int = 4,
    ) -> None:
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        self.double_q = checks.flag("double", double)
        self.huber = checks.one_of("loss", loss, ("huber", "mse")) == "huber"
        self.target_period = checks.whole("target_period", target_period)
        self.tau = checks.number("tau", checks.positive("tau", tau), 0, 1)
        self.final_epsilon = checks.number("final_epsilon", final_epsilon, 0, 1)
        self.exploration_fraction = checks.number("exploration_fraction", exploration_fraction, 0, 1)

        self.memory_size = checks.whole("memory", memory, least=0)
        self.sequence_length = checks.whole("sequence_length", sequence_length)
        burn_in = checks.whole("burn_in", burn_in, least=0)
        if self.memory_size:
            self.needs = self.needs._replace(
                window=self.sequence_length, burn_in=burn_in, carry_size=self.memory_size
            )
            vars(self)["update"] = self.update_on_windows

        agent_id = checks.flag("agent_id", agent_id)
        self.policy = self.policy_class(
            spec, self.q_net(net), dueling, normalize_observations, action_masks, agent_id
        )
        self.target = Target(self.policy.q)
        self.optimizer = Optimizer.of(self, ("policy",), learning_rate, learning_rate_schedule, max_grad_norm)

    def changeable_keys(self) -> dict[str, Key]:
        return super().changeable_keys() | {
            "double": Key(checks.flag, [(self, "double_q")]),
            "target_period": Key(checks.whole),
            "tau": Key(checks.positive_share),
            **dict.fromkeys(("final_epsilon", "exploration_fraction"), Key(checks.share)),
        }

    def idle_keys(self) -> dict[str, str]:
        idle = {"exploration_fraction": "with agent.final_epsilon=1"} if self.final_epsilon == 1 else {}
        if not self.memory_size:
            windowed = ["burn_in"] if self.needs.window else ["burn_in", "sequence_length"]
            idle |= dict.fromkeys(windowed, "with agent.memory=0")
        return idle

    def use_lap(self) -> None:
        super().use_lap()
        if not self.huber:
            raise ConfigError("buffer=lap needs the Huber loss. Set agent.loss=huber, or use buffer=per.")

    def q_net(self, net: Net) -> Net:
        """What builds the Q-network, from the config's `net`."""
        return partial(Recurrent, net, size=self.memory_size) if self.memory_size else net

    def features(self, observations: Tensors, for_target: bool = False) -> Any:
        """What the Q-network, or its target, reads. With memory the two differ."""
        if self.memory_size:
            refuse_changes(observations)
            return Remembered(observations["memory.target" if for_target else "memory"])
        return self.policy.encoder(observations)

    def remembered(self, windows: Windows) -> Windows:
        """What follows the burn-in, with both networks' memories among its fields."""
        own, target, burn_in = memory_in(self.policy.q), memory_in(self.target), self.needs.burn_in
        if own is None or target is None:
            return windows
        fields = own.replayed(windows, self.policy.encoder, burn_in)
        with torch.no_grad(), self.while_bootstrapping():
            fields |= {
                f"{n}.target": f for n, f in target.replayed(windows, self.policy.encoder, burn_in).items()
            }
        windows = windows.since(burn_in)
        return windows._replace(
            observations={n: f for n, f in windows.observations.items() if n != "carry.q"} | fields
        )

    def while_bootstrapping(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def update_on_windows(self, windows: Windows) -> tuple[Tensor | None, Tensors]:
        """With memory this stands before `update`, which gets the windows' steps as `Transitions`."""
        windows, needs = self.remembered(windows), self.needs
        batch = transitions(windows, needs.n_step, needs.gamma)
        for fields in (batch.observations, batch.next_observations):
            sealed(fields)
        td_errors, metrics = type(self).update(self, batch)
        valid = windows.valid[: needs.window]
        if td_errors is None:
            return None, metrics
        return window_priorities(td_errors.reshape(valid.shape), valid), metrics

    def values_and_targets(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Q of the actions taken, and what it should be. Each is [batch, agent]."""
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
