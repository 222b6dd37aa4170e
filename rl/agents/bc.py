"""Behaviour cloning (Pomerleau, 1988): the policy under which a dataset's actions are most likely.

    loss = -mean(log pi(a|s))

pi is categorical for choices. For a Box it is a Gaussian, whose mean is then fitted by least squares.
"""

from torch import Tensor

from rl.accel.optimizer import Optimizer, optimizer_keys
from rl.agents.cloning import ClonedPolicy
from rl.agents.off_policy import ReplayAgent, UpdateSchedule
from rl.core.changes import Key
from rl.core.checks import Count, Flag, Positive, checked
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors, Transitions, detached
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net


class BC(ReplayAgent):
    """conf/agent/bc.yaml explains the arguments."""

    policy: ClonedPolicy
    policy_class = ClonedPolicy
    offline = True
    goes_online = False  # It would only imitate itself.

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        rollout_steps: Count = 50,
        batch_size: Count = 256,
        learning_rate: Positive = 1e-3,
        learning_rate_schedule: str = "cosine",
        max_grad_norm: Positive | None = None,
        normalize_observations: Flag = True,
        action_masks: bool = True,
        actor_keys: Keys = None,
    ) -> None:
        super().__init__(UpdateSchedule(rollout_steps, 1.0, 0, batch_size, 1, 1.0))
        spec = with_agents_roles(spec, actor_keys, None)
        self.policy = self.policy_class("bc", spec, net, normalize_observations, action_masks)
        self.optimizer = Optimizer.of(self, ("policy",), learning_rate, learning_rate_schedule, max_grad_norm)

    def loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        """The loss and its metrics."""
        log_probs, entropies = self.policy.log_probs(batch.observations, batch.actions)
        return -(batch.weights * log_probs).mean(), {"entropy": entropies.mean()}

    def update(self, batch: Transitions) -> tuple[Tensor | None, Tensors]:
        loss, metrics = self.loss(batch)
        metrics = detached({"actor_loss": loss, **metrics, "grad_norm": self.optimizer.minimize(loss)})
        self.policy.floor_deviations()
        return metrics.pop("td_errors", None), metrics

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        return self.update(batch)

    def changeable_keys(self) -> dict[str, Key]:
        return optimizer_keys(self.optimizer)
