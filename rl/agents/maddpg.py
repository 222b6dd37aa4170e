"""MADDPG (Lowe et al., 2017): each agent's critic reads the global state and all agents' actions.

For agent i, with the state s and the joint action a. Each Q is [critic, batch, agent]:

    y_i         = r_i + gamma min over critics of Q_target(o'_i, s', pi_target(o'_1), ..., pi_target(o'_n))
    critic loss = mean((y_i - Q(o_i, s, a))^2)
    actor loss  = mean(output_penalty outputs^2 - Q(o_i, s, a with a_i replaced by pi(o_i)))
"""

from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.discrete_sac import SoftmaxPolicy
from rl.agents.off_policy import ActorCritic, UpdateSchedule
from rl.agents.td3 import DeterministicPolicy
from rl.core.changes import Key
from rl.core.checks import Count, Flag, NotNegative, Positive, PositiveShare, Share, Whole, checked
from rl.core.errors import ConfigError
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.actions import bounded_box
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor, beside_state, critics_encoder
from rl.nets.target import Target
from rl.nets.teams import PerAgent
from rl.ops.distributions import gumbel
from rl.ops.windows import lambda_returns, window_priorities


class MADDPG(ActorCritic):
    """conf/agent/maddpg.yaml explains the arguments. Its batches are `Windows` of one step."""

    policy: Any
    trains_teams = True

    @checked
    def __init__(
        self, spec: EnvSpec, net: Net, share_parameters: Flag = True, agent_id: Flag = True,
        critics: Count = 1, policy_delay: Count = 1, exploration_noise: float = 0.1,
        output_penalty: NotNegative = 1e-3, rollout_steps: Count = 25, replay_ratio: Positive = 0.01,
        learning_starts: Whole = 25_000, batch_size: Count = 1024, n_step: Count = 1, gamma: Share = 0.95,
        learning_rate: Positive = 0.01, learning_rate_schedule: str = "constant",
        max_grad_norm: Positive | None = 0.5, tau: PositiveShare = 0.01, normalize_observations: Flag = False,
        critic_net: Net | None = None, actor_keys: Keys = None, critic_keys: Keys = None,
    ) -> None:  # fmt: skip
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        spec = with_agents_roles(spec, actor_keys, critic_keys)
        if spec.team is None:
            raise ConfigError("agent maddpg needs a team, and the env has one agent. Use agent=ddpg.")
        self.needs = self.needs._replace(window=1, state=True)
        self.tau, self.policy_delay, self.output_penalty = tau, policy_delay, output_penalty
        ids, critic_net = agent_id, critic_net or net
        if not share_parameters:
            ids, net, critic_net = False, *(partial(PerAgent, n, spec.num_agents) for n in (net, critic_net))

        self.discrete = isinstance(spec.action_space, spaces.Discrete)
        if self.discrete:
            self.policy = SoftmaxPolicy(spec, net, normalize_observations, ids)
        else:
            bounded_box("maddpg", spec.action_space, team=True)
            self.policy = DeterministicPolicy(spec, net, exploration_noise, normalize_observations, ids)
        self.width = self.policy.choices if self.discrete else self.policy.scaler.size
        self.state = Preprocessor(spec, normalize_observations, state=True)
        self.critic_preprocessor = critics_encoder(spec, self.policy.encoder)
        inputs = self.encoder_for_critics.size + self.state.size + spec.num_agents * self.width
        images = beside_state(self.encoder_for_critics, self.state)
        self.critics = critic_net(inputs, 1, copies=critics, **images)
        self.target_actor, self.target_critics = Target(self.policy.actor), Target(self.critics)
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.actor_optimizer = Optimizer.of(self, ("policy",), *settings)
        self.critic_optimizer = Optimizer.of(self, ("critics",), *settings)

    def observe(self, rows: Tensors) -> None:
        super().observe(rows)
        self.state.observe(rows)

    def noise(self, actions: Tensor) -> Tensor:
        """Gumbel noise for Discrete actions. Row 0 is for the actors, and later rows for their targets."""
        return gumbel(torch.rand(*actions.shape[:-1], self.width * self.discrete, device=actions.device))

    def chosen(self, outputs: Tensor, observations: Tensors, noise: Tensor) -> Tensor:
        """The actions as a critic reads them. A choice is one-hot, with the gradient of its softmax."""
        if not self.discrete:
            return outputs.tanh()
        soft = (self.policy.allowed(outputs, observations) + noise).softmax(-1)
        return self.coded(soft.argmax(-1, keepdim=True)) + (soft - soft.detach())

    def coded(self, actions: Tensor) -> Tensor:
        return (
            (actions == torch.arange(self.width, device=actions.device)).float() if self.discrete else actions
        )

    def values(self, critics: Any, observations: Tensors, joint: Tensor, present: Tensor) -> Tensor:
        """[critic, ..., agent]. `joint` is [..., agent or 1, actor, part]; absent actors count as zeros."""
        joint = joint.where(present[..., None, :, None], 0.0).flatten(-2)
        parts = self.encoder_for_critics(observations), self.state(observations), joint
        values: Tensor = critics(torch.cat([part.expand(*present.shape, -1) for part in parts], -1))
        return values.squeeze(-1)

    def critic_loss(self, batch: Any, noise: Tensor) -> tuple[Tensor, Tensors]:
        now, later = (
            {n: field[rows] for n, field in batch.observations.items()} for rows in (0, slice(1, None))
        )
        valid, continues = batch.valid[0], batch.continues[:-1]
        with torch.no_grad():
            actions = self.chosen(self.target_actor(self.policy.encoder(later)), later, noise[1:])
            next_values = self.values(self.target_critics, later, actions.unsqueeze(-3), continues).amin(0)
            discounts, steps = self.needs.gamma * continues, self.needs.n_step
            targets = lambda_returns(batch.rewards[:-1], next_values, discounts, batch.valid[1:], steps, 1.0)[
                0
            ]
        values = self.values(self.critics, now, self.coded(batch.actions[0]).unsqueeze(-3), valid)
        td_errors = (targets - values).where(valid, 0.0)
        return (batch.weights * td_errors.square()).sum() / valid.sum(), {
            "td_errors": window_priorities(
                td_errors.detach().abs().mean(0, keepdim=True), valid.unsqueeze(0)
            ),
            "q": values.detach().mean(0).where(valid, 0.0).sum() / valid.sum(),
        }

    def actor_loss(self, batch: Any, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Each agent's action comes from its actor, and its teammates' actions from the batch."""
        now, valid = {name: field[0] for name, field in batch.observations.items()}, batch.valid[0]
        outputs = self.policy.actor(self.policy.encoder(now))
        own, taken = self.chosen(outputs, now, noise[0]), self.coded(batch.actions[0])
        is_own = torch.eye(valid.shape[-1], dtype=torch.bool, device=valid.device).unsqueeze(-1)
        joint = own.unsqueeze(-2).where(is_own, taken.unsqueeze(-3))
        values = self.values(self.critics, now, joint, valid)[0]
        losses = self.output_penalty * outputs.square().mean(-1) - values
        return losses.where(valid, 0.0).sum() / valid.sum(), {}

    def update_targets(self) -> None:
        self.target_actor.follow(self.tau)
        self.target_critics.follow(self.tau)

    def changeable_keys(self) -> dict[str, Key]:
        return super().changeable_keys() | {"output_penalty": Key()}

    def idle_keys(self) -> dict[str, str]:
        return {"exploration_noise": "on Discrete actions, which are sampled"} if self.discrete else {}
