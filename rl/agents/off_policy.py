"""The update loop of the replay agents, and the actor-critic update that TD3 and SAC build on."""

from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from rl.accel.optimizer import Optimizer, optimizer_keys
from rl.agents.bounded_policy import BoundedPolicy as BoundedPolicy
from rl.agents.update_schedule import UpdateSchedule as UpdateSchedule
from rl.compile.accelerator import CompiledBlock, as_block
from rl.core.agent import Accelerate, Agent, Buffer, Progress
from rl.core.changes import Key, buffer_of, plain_keys
from rl.core.checks import (
    Count,
    NotNegative,
    Positive,
    PositiveShare,
    Share,
    Whole,
)
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Transitions, detached, mean_metrics
from rl.nets.modes import evaluation_mode
from rl.nets.preprocessor import Preprocessor
from rl.nets.target import Target
from rl.ops.losses import huber
from rl.ops.schedules import Schedule, set_to

_OPTIMIZERS = ("optimizer", "actor_optimizer", "critic_optimizer", "embedding_optimizer")


class ReplayAgent(Agent):
    """The replay loop. A subclass builds `policy` and its optimisers, and writes `learn_from`."""

    gamma: Share
    n_step: Count
    replay_ratio: Positive
    learning_starts: Whole

    def __init__(self, replay: UpdateSchedule) -> None:
        super().__init__()
        self.replay, self.needs = replay, replay.needs

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        for target in self._targets:
            target.follow_attributes()
        for optimizer in self._optimizers:
            optimizer.learning_rate.set(progress.before)
        self.observe(getattr(buffer, "as_sampled", buffer.rollout))
        calls, replayed = ((buffer, number) for number in self.replay.due(buffer, progress)), self._replayed
        updates = (
            replayed.each(calls) if isinstance(replayed, CompiledBlock) else list(starmap(replayed, calls))
        )
        return mean_metrics(updates) | self.explore(progress)

    def observe(self, rows: Tensors) -> None:
        """Add a round to the normalisers' statistics."""
        policy: Any = self.policy
        policy.encoder.observe(rows)

    def _replayed(self, buffer: Buffer, number: int) -> Tensors:
        batch, slots = buffer.sample()
        td_errors, metrics = self.learn_from(batch, number)
        if td_errors is not None and batch.weights.shape[1] > 1:  # Padded samples: zero their TD errors.
            td_errors = td_errors.reshape(*batch.weights.shape, -1).where(
                batch.weights.unsqueeze(-1) > 0, 0.0
            )
        buffer.update_priorities(slots, td_errors)
        return metrics

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        vars(self)["_replayed"] = as_block(wrap, self._replayed)

    @cached_property
    def _optimizers(self) -> list[Optimizer]:
        return [module for module in self.modules() if isinstance(module, Optimizer)]

    @cached_property
    def _targets(self) -> list[Target]:
        return [module for module in self.modules() if isinstance(module, Target)]

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        """Makes the run's `number`-th update by calling `update`. Returns TD errors and metrics."""
        raise NotImplementedError

    def explore(self, progress: Progress) -> Tensors:
        """Set how the policy explores in the next round. Returns metrics."""
        return {}

    def changeable_keys(self) -> dict[str, Key]:
        keys = optimizer_keys(*(getattr(self, n) for n in _OPTIMIZERS if hasattr(self, n)))
        keys |= {"gamma": Key([(self, "_discount")]), "n_step": Key([(self, "_look_ahead")])}
        if self.replay.is_offline:
            return keys
        return keys | {
            "replay_ratio": Key([(self.replay, "ratio")]),
            "learning_starts": Key([(self.replay, "learning_starts")]),
        }

    @property
    def _discount(self) -> float:
        return self.needs.gamma

    @_discount.setter
    def _discount(self, gamma: float) -> None:
        self._set_need("gamma", gamma)

    @property
    def _look_ahead(self) -> int:
        return self.needs.n_step

    @_look_ahead.setter
    def _look_ahead(self, n_step: int) -> None:
        self._set_need("n_step", n_step)

    def _set_need(self, name: str, value: float) -> None:
        """For the keys that the buffer has copied."""
        if (buffer := buffer_of(self)) is not None:
            if not hasattr(buffer, f"set_{name}"):
                raise ConfigError(
                    f"agent.{name} cannot change, as {type(buffer).__name__} has no set_{name}."
                )
            getattr(buffer, f"set_{name}")(value)
        for needs in (self.needs, self.replay.needs):
            setattr(needs, name, value)

    def use_lap(self) -> None:
        """Called for `buffer=lap`, which has no importance weights and therefore needs a Huber loss."""
        method = "critic_loss" if hasattr(self, "critic_loss") else "loss"
        nearest = next((vars(k) for k in type(self).__mro__ if {method, "takes_lap"} & vars(k).keys()), None)
        names = getattr(getattr(getattr(self, method, None), "__code__", None), "co_names", ())
        if not (nearest and nearest.get("takes_lap")) and not {"huber", "huber_loss"}.intersection(names):
            raise ConfigError(
                f"buffer=lap needs a Huber loss of TD errors, and {type(self).__name__} has a {method} of "
                "its own. Use buffer=per. If that loss is a Huber loss, give its class takes_lap = True."
            )


class ActorCritic(ReplayAgent):
    """Each update steps the critics. Every `policy_delay`-th update also steps the actor and the targets.

    A subclass builds `policy`, `critics`, their targets and two optimisers, and writes the two losses.
    Critics that see other entries than the actor have a `critic_preprocessor`.
    """

    policy: BoundedPolicy
    critics: nn.Module
    critic_optimizer: Optimizer
    actor_optimizer: Optimizer
    target_critics: Target
    lap = False  # Whether the critics use `lap_loss`.
    delays_targets = True  # If not, the targets move at every update.
    # Each of these keys can change in mid-run if the subclass has it.
    tau: PositiveShare
    policy_delay: Count = 1
    target_period: Count
    target_noise: NotNegative
    target_noise_clip: NotNegative
    exploration_noise: NotNegative

    def __init__(self, replay: UpdateSchedule) -> None:
        super().__init__(replay)
        self.critic_preprocessor: Preprocessor | None = None

    @property
    def encoder_for_critics(self) -> Preprocessor:
        return self.critic_preprocessor or self.policy.encoder

    def features_for_critics(self, observations: Tensors, actors: Tensor) -> Tensor:
        """The critics' features, given the actor's features of the same observations."""
        return actors if self.critic_preprocessor is None else self.critic_preprocessor(observations)

    def only_updates(self) -> bool:
        """Whether `learn` does no more by now than to set the `changing_rates` and call `replayed`."""
        methods = (getattr(getattr(self, name), "__func__", None) for name in ("learn", "observe", "explore"))
        return (
            tuple(methods) == (ActorCritic.learn, ActorCritic.observe, ActorCritic.explore)
            and type(self.replay) is UpdateSchedule
            and self.replay.updates > 0
            and not any(target.follows_tensors for target in self._targets)
            and not (self.policy.encoder.observes or self.encoder_for_critics.observes)
            and all(type(each.learning_rate) is Schedule for each in self._optimizers)
        )

    def changing_rates(self) -> list[Schedule]:
        return [each.learning_rate for each in self._optimizers if not each.learning_rate.is_constant]

    @property
    def replayed(self) -> Any:
        return self._replayed

    def observe(self, rows: Tensors) -> None:
        super().observe(rows)
        if self.critic_preprocessor is not None:
            self.critic_preprocessor.observe(rows)

    def noise(self, actions: Tensor) -> Tensor:
        """The Gaussian noise of one update."""
        return torch.randn_like(actions)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """The loss and its metrics. Their `td_errors` [batch, agent] become the priorities."""
        raise NotImplementedError

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """The loss and its metrics. The critics are in evaluation mode."""
        raise NotImplementedError

    def update_targets(self) -> None:
        self.target_critics.follow(self.tau)

    def after_critic_step(self) -> None:
        pass

    def after_actor_step(self) -> None:
        pass

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        return self.update(batch, self.noise(batch.actions), number % self.policy_delay == 0)

    def update(
        self, batch: Transitions, noise: Tensor, with_actor: bool = True
    ) -> tuple[Tensor | None, Tensors]:
        claimed: set[int] = set()
        loss, metrics = self.critic_loss(batch, noise)
        norm = self.critic_optimizer.minimize(loss, claimed)
        metrics = {"critic_loss": loss, **metrics, "critic_grad_norm": norm}
        self.after_critic_step()
        if with_actor:
            with evaluation_mode(self.critics):
                loss, more = self.actor_loss(batch, noise)
            norm = self.actor_optimizer.minimize(loss, claimed)
            metrics |= {"actor_loss": loss, **more, "actor_grad_norm": norm}
            self.after_actor_step()
        if with_actor or not self.delays_targets:
            self.update_targets()
        metrics = detached(metrics)
        return metrics.pop("td_errors", None), metrics

    def explore(self, progress: Progress) -> Tensors:
        if self.replay.updates:
            set_to(self.policy.warming_up, False)
        return {}

    def changeable_keys(self) -> dict[str, Key]:
        names = "tau", "policy_delay", "target_period", "target_noise", "target_noise_clip"
        keys = super().changeable_keys() | plain_keys(*(name for name in names if hasattr(self, name)))
        if hasattr(self.policy, "_deviation"):
            keys["exploration_noise"] = Key([(self.policy, "_deviation")])
        return keys

    def idle_keys(self) -> dict[str, str]:
        noise, clip = getattr(self, "target_noise", 1), getattr(self, "target_noise_clip", 1)
        if not noise:
            return {"target_noise_clip": "with agent.target_noise=0"} if clip else {}
        return {} if clip else {"target_noise": "with agent.target_noise_clip=0"}

    def use_lap(self) -> None:
        if not self.lap:
            super().use_lap()
            self.lap = True

    def lap_loss(self, batch: Transitions, values: Tensor, td_errors: Tensor) -> tuple[Tensor, Tensors]:
        """The critics' loss under `buffer=lap` (Fujimoto et al., 2020). Inputs: [critic, batch, agent]."""
        loss = (batch.weights * huber(td_errors).sum(0)).mean()
        return loss, {"td_errors": td_errors.detach().abs().amax(0), "q": values.detach().mean()}


def action_values(critics: nn.Module, features: Tensor, actions: Tensor) -> Tensor:
    """Q(s, a) of each critic, [critic, batch, agent]."""
    values: Tensor = critics(torch.cat([features, actions], -1))
    return values.squeeze(-1)
