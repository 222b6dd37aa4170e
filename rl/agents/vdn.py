"""Value-decomposition networks (Sunehag et al., 2018): a team's value is the sum of its utilities.

For windows [time, batch, agent], where agent i has the utility Q_i and r is the team's mean reward:

    Q_team = mix(Q_1(o_1, a_1), ..., Q_n(o_n, a_n))         here the sum; [time, batch, 1]
    y      = r + gamma Q_team,target(s', each agent's greedy action)        or its n-step lambda-return
    loss   = mean((y - Q_team)^2), or the Huber loss
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl.agents.dqn import DQN
from rl.core.changes import Key, plain_keys
from rl.core.checks import Flag, Positive, Share, checked
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Windows
from rl.core.spec import EnvSpec
from rl.nets.actions import discrete_choices
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.nets.recurrent import Recurrent, refuse_changes, sealed
from rl.nets.teams import PerAgent
from rl.ops.losses import huber
from rl.ops.windows import lambda_returns, window_priorities


class VDN(DQN):
    """conf/agent/vdn.yaml explains the arguments. Its batches are `Windows`, with or without memory."""

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        share_parameters: Flag = True,
        td_lambda: Share = 1.0,
        reward_scale: Positive = 1.0,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__.lower()
        if spec.team is None:
            raise ConfigError(f"agent {name} needs a team, and the env has one agent. Use agent=dqn.")
        discrete_choices(name, spec.action_space, team=True)
        self._separate = 0 if share_parameters else spec.num_agents
        super().__init__(spec, net, **(kwargs | {"agent_id": False} if self._separate else kwargs))
        self.td_lambda = td_lambda
        self.reward_scale = reward_scale
        self.needs = self.needs._replace(window=self.sequence_length)

    def q_net(self, net: Net) -> Net:
        def each(net: Net) -> Net:
            return partial(PerAgent, net, self._separate) if self._separate else net

        recurrent = partial(Recurrent, net, size=self.memory_size, each=each, memory_net=self.memory_net)
        return recurrent if self.memory_size else each(net)

    def mix(self, utilities: Tensor, observations: Tensors, for_target: bool = False) -> Tensor:
        """The team's value [..., 1]. An absent agent has a utility of 0."""
        return utilities.sum(-1, keepdim=True)

    def update_on_windows(self, windows: Windows) -> tuple[Tensor | None, Tensors]:
        batch: Any = self.remembered(windows)
        sealed(batch.observations)
        return type(self).update(self, batch)

    def _mixed(self, utilities: Tensor, observations: Tensors, for_target: bool) -> Tensor:
        values, wanted = self.mix(utilities, observations, for_target), [*utilities.shape[:-1], 1]
        if list(values.shape) != wanted:
            raise ConfigError(
                f"mix must give the shape {wanted}, not {list(values.shape)}. Keep the agent axis."
            )
        return values

    def values_and_targets(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Q_team of the actions taken, and its target y. Each is [time, batch, 1]."""
        q, length = self.policy.q, self.needs.window
        if self.memory_size:
            refuse_changes(batch.observations)
        now = sealed({name: field[:length] for name, field in batch.observations.items()})
        later = sealed({name: field[1:] for name, field in batch.observations.items()})
        valid, continues = batch.valid[:-1], batch.continues[:-1]
        with torch.no_grad(), evaluation_mode(q):
            values = self.target(self.features(later, for_target=True))
            choices = self.policy.best(q(self.features(later)) if self.double_q else values, later)
            utilities = values.gather(-1, choices).squeeze(-1).where(continues, 0.0)
            targets = lambda_returns(
                self.reward_scale * batch.rewards[:-1].where(valid, 0.0).mean(-1, keepdim=True),
                self._mixed(utilities, later, for_target=True),
                self.needs.gamma * continues.any(-1, keepdim=True),
                # If an agent was truncated, it has no further step, so the return bootstraps here.
                (continues == batch.valid[1:]).all(-1, keepdim=True),
                self.needs.n_step,
                self.td_lambda,
            )
        taken = q(self.features(now)).gather(-1, batch.actions[:length]).squeeze(-1)
        return self._mixed(taken.where(valid[:length], 0.0), now, for_target=False), targets

    def loss(self, batch: Any) -> tuple[Tensor, Tensors]:
        values, targets = self.values_and_targets(batch)
        valid = batch.valid[: len(values)].any(-1, keepdim=True)
        td_errors = (targets - values).where(valid, 0.0)
        losses = batch.weights * (huber(td_errors) if self.huber else td_errors.square())
        return losses.sum() / valid.sum(), {
            "td_errors": window_priorities(td_errors.detach(), valid),
            "q": values.detach().where(valid, 0.0).sum() / valid.sum(),
        }

    def changeable_keys(self) -> dict[str, Key]:
        return super().changeable_keys() | plain_keys("td_lambda", "reward_scale")

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | ({"td_lambda": "with agent.n_step=1"} if self.needs.n_step == 1 else {})
