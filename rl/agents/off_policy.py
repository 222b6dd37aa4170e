"""What the replay agents share: when to update, the loop over those updates, and how to start exploring."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Generator, Tensor, nn

from rl.accel.optimizer import Optimizer, optimizer_keys
from rl.compile.accelerator import CompiledBlock, as_block
from rl.core import checks
from rl.core.agent import Accelerate, Agent, Buffer, Needs, Policy, Progress
from rl.core.changes import Key, buffer_of
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Transitions, detached, mean_metrics
from rl.core.spec import EnvSpec
from rl.nets.actions import BoxScaler, bounded_box
from rl.nets.modes import evaluation_mode
from rl.nets.preprocessor import Preprocessor
from rl.nets.target import Target
from rl.ops.losses import huber
from rl.ops.schedules import set_to

_OPTIMIZERS = ("optimizer", "actor_optimizer", "critic_optimizer", "embedding_optimizer")


class UpdateSchedule(nn.Module):
    """Hands out `replay_ratio` updates for every env step, however many envs take those steps."""

    def __init__(
        self,
        rollout_steps: int,
        replay_ratio: float,
        learning_starts: int,
        batch_size: int,
        n_step: int,
        gamma: float,
    ) -> None:
        super().__init__()
        self.needs = Needs(
            on_policy=False,
            rollout_steps=checks.whole("rollout_steps", rollout_steps),
            updates_per_step=checks.positive("replay_ratio", replay_ratio),
            batch_size=checks.whole("batch_size", batch_size),
            n_step=checks.whole("n_step", n_step),
            gamma=checks.number("gamma", gamma, 0, 1),
        )
        self.learning_starts = checks.whole("learning_starts", learning_starts, least=0)
        self.updates = 0
        self.held = False  # While it is set, updates are earned and not yet handed out.
        self._steps = 0  # Env steps that have earned updates.
        self._credit = 0.0  # What those earned beyond the present ratio, while it was another.

    @property
    def ratio(self) -> float:
        return self.needs.updates_per_step

    @ratio.setter
    def ratio(self, ratio: float) -> None:
        self._credit += self._steps * (self.ratio - ratio)
        self.needs = self.needs._replace(updates_per_step=ratio)

    def due(self, buffer: Buffer, progress: Progress) -> Iterator[int]:
        """The numbers, counted from 1 over the run, of the updates that this round has earned."""
        own = vars(self)  # A module's own way to set an attribute is slow.
        own["_steps"] += min(max(buffer.steps_added - self.learning_starts, 0), progress.new_steps)
        earned = self._credit + self._steps * self.needs.updates_per_step
        while not self.held and self.updates + 1 <= earned + 1e-9:
            own["updates"] += 1
            yield self.updates

    def get_extra_state(self) -> dict[str, float]:
        return {"updates": self.updates, "steps": self._steps, "ratio": self.ratio, "credit": self._credit}

    def set_extra_state(self, state: Any) -> None:
        self.ratio = state.get("ratio", self.ratio)
        self.updates, self._steps, self._credit = state["updates"], state["steps"], state.get("credit", 0.0)


class ReplayAgent(Agent):
    """The replay loop. A subclass builds `policy` and its optimisers, and writes `learn_from`."""

    def __init__(self, replay: UpdateSchedule) -> None:
        super().__init__()
        self.replay, self.needs = replay, replay.needs

    def changeable_keys(self) -> dict[str, Key]:
        keys = optimizer_keys(*(getattr(self, n) for n in _OPTIMIZERS if hasattr(self, n)))
        return keys | {
            "gamma": Key(checks.share, [(self, "_discount")]),
            "replay_ratio": Key(checks.positive, [(self.replay, "ratio")]),
        }

    @property
    def _discount(self) -> float:
        return self.needs.gamma

    @_discount.setter
    def _discount(self, gamma: float) -> None:
        if (buffer := buffer_of(self)) is not None:
            if not hasattr(buffer, "set_gamma"):
                raise ConfigError(f"agent.gamma cannot change, as {type(buffer).__name__} has no set_gamma.")
            buffer.set_gamma(gamma)
        self.needs, self.replay.needs = (own.needs._replace(gamma=gamma) for own in (self, self.replay))

    def use_lap(self) -> None:
        """`buffer=lap` samples by priority without weights, which only the Huber loss makes up for."""
        method = "critic_loss" if hasattr(self, "critic_loss") else "loss"
        nearest = next((vars(k) for k in type(self).__mro__ if {method, "takes_lap"} & vars(k).keys()), None)
        if not nearest or not nearest.get("takes_lap"):
            raise ConfigError(
                f"buffer=lap needs a Huber loss of TD errors, and {type(self).__name__} has a {method} of "
                "its own. Use buffer=per. If that loss is a Huber loss, give its class takes_lap = True."
            )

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
        if td_errors is not None and batch.weights.shape[1] > 1:  # A team's transitions have stand-ins.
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
        """The run's `number`-th update: TD errors and metrics. It calls `update`, which can compile alone."""
        raise NotImplementedError

    def explore(self, progress: Progress) -> Tensors:
        """Set how the policy explores in the next round. Returns metrics."""
        return {}


class ActorCritic(ReplayAgent):
    """A step of the critics, and at every `policy_delay`-th one a step of the actor and the targets.

    A subclass builds `policy`, `critics`, their targets and two optimisers, and writes the two losses.
    """

    policy: "BoundedPolicy"
    critics: nn.Module
    critic_optimizer: Optimizer
    actor_optimizer: Optimizer
    target_critics: Target
    tau: float
    policy_delay = 1
    lap = False

    def changeable_keys(self) -> dict[str, Key]:
        own = {
            "tau": Key(checks.positive_share),
            **dict.fromkeys(("policy_delay", "target_period"), Key(checks.whole)),
            **dict.fromkeys(("target_noise", "target_noise_clip"), Key(checks.not_negative)),
        }
        keys = super().changeable_keys() | {name: key for name, key in own.items() if hasattr(self, name)}
        if hasattr(self.policy, "_deviation"):
            keys["exploration_noise"] = Key(checks.not_negative, [(self.policy, "_deviation")])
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
        """The critics' loss under `buffer=lap` (Fujimoto et al., 2020), from [critic, batch, agent]."""
        loss = (batch.weights * huber(td_errors).sum(0)).mean()
        return loss, {"td_errors": td_errors.detach().abs().amax(0), "q": values.detach().mean()}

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

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        return self.update(batch, self.noise(batch.actions), number % self.policy_delay == 0)

    def update(
        self, batch: Transitions, noise: Tensor, with_actor: bool = True
    ) -> tuple[Tensor | None, Tensors]:
        claimed: set[int] = set()
        loss, metrics = self.critic_loss(batch, noise)
        norm = self.critic_optimizer.minimize(loss, claimed)
        metrics = {"critic_loss": loss, **metrics, "critic_grad_norm": norm}
        if with_actor:
            with evaluation_mode(self.critics):
                loss, more = self.actor_loss(batch, noise)
            norm = self.actor_optimizer.minimize(loss, claimed)
            metrics |= {"actor_loss": loss, **more, "actor_grad_norm": norm}
            self.update_targets()
        metrics = detached(metrics)
        return metrics.pop("td_errors", None), metrics

    def explore(self, progress: Progress) -> Tensors:
        set_to(self.policy.warming_up, self.replay.updates == 0)
        return {}


class BoundedPolicy(Policy):
    """A policy with actions in [-1, 1], which explores uniformly until `warming_up` is cleared."""

    warming_up: Tensor
    fresh_on_warm_start = ("warming_up",)

    def __init__(
        self, agent: str, spec: EnvSpec, normalize_observations: bool, agent_id: bool = False
    ) -> None:
        super().__init__()
        space = bounded_box(agent, spec.action_space)
        self.encoder = Preprocessor(
            spec, checks.flag("normalize_observations", normalize_observations), agent_id
        )
        self.scaler = BoxScaler(space)
        self.register_buffer("warming_up", torch.tensor(True))

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.randn(*shape, self.scaler.size, generator=generator, device=generator.device)

    def explored(self, actions: Tensor, noise: Tensor) -> Tensor:
        """`actions`, or while warming up, uniform ones made from the same Gaussian noise."""
        return torch.where(self.warming_up, torch.erf(noise / math.sqrt(2)), actions)

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.scaler.forward(actions)


def action_values(critics: nn.Module, features: Tensor, actions: Tensor) -> Tensor:
    """[critic, batch, agent]."""
    values: Tensor = critics(torch.cat([features, actions], -1))
    return values.squeeze(-1)
