"""Learning from a teacher (DAgger; Ross et al., 2011).

The student acts, and the teacher says what it would have done at each of the student's steps. Then come
`epochs` of minibatches over that round:

    loss = -mean(log pi(teacher's action | s))

A Box's deviation is fixed, so there this is the squared error of the mean. New rounds replace old ones.
"""

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer, optimizer_keys
from rl.agents.critic import as_fields, features
from rl.agents.epochs import EpochAgent, minibatch_size_for
from rl.agents.on_policy import StochasticPolicy, acted_on, as_samples, checked_length
from rl.agents.teacher import Teacher
from rl.core.agent import Accelerate, Buffer, Needs, Progress
from rl.core.changes import Key, plain_keys
from rl.core.checks import Count, Flag, Number, Positive, Whole, checked
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors, extra_fields, fresh_starts, valid_or_timed_out
from rl.core.spec import EnvSpec
from rl.nets.actions import NEVER, GaussianHead
from rl.nets.memory import MemoryNet, chosen
from rl.nets.mlp import Net, Widths
from rl.ops.losses import mask_weights


class DAgger(EpochAgent):
    """conf/agent/dagger.yaml explains the arguments."""

    policy: StochasticPolicy
    policy_class = StochasticPolicy
    trains_teams = True

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        teacher: str | None = None,
        teacher_policy: str | int = "final",
        rollout_steps: Count = 64,
        epochs: Count = 4,
        num_minibatches: Count = 4,
        learning_rate: Positive = 2e-3,
        learning_rate_schedule: str = "linear",
        max_grad_norm: Positive | None = 1.0,
        log_std_init: Number = -1.0,
        normalize_observations: Flag = True,
        center_images: Flag = False,
        action_masks: bool = True,
        memory: Whole = 0,
        sequence_length: int = 16,
        agent_id: Flag = True,
        actor_keys: Keys = None,
        memory_net: MemoryNet | None = None,
        memory_head: Widths = (),
    ) -> None:
        super().__init__()
        self.teacher = Teacher(spec, teacher, teacher_policy)
        self.epochs, self.minibatches = epochs, num_minibatches
        size = minibatch_size_for(spec, rollout_steps, num_minibatches, 1)
        self._length = checked_length(sequence_length, rollout_steps, size) if memory else None
        self.needs = Needs(True, rollout_steps, epochs * num_minibatches / (rollout_steps * spec.num_envs))

        options = normalize_observations, log_std_init, action_masks, memory, agent_id, center_images
        spec = with_agents_roles(spec, actor_keys, None)
        recurrence = chosen(memory_net=memory_net, memory_head=memory_head)
        self.policy = self.policy_class("dagger", spec, net, *options, **recurrence)
        # Fitted to a deterministic teacher, the deviation would vanish, and with it all exploration.
        self.policy.head.requires_grad_(False)
        self.optimizer = Optimizer.of(self, ("policy",), learning_rate, learning_rate_schedule, max_grad_norm)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.optimizer.learning_rate.set(progress.before)
        with torch.no_grad():
            batch = self.batch(buffer.rollout)
        metrics, _ = self.learn_epochs(batch)
        return metrics | {"learning_rate": self.optimizer.learning_rate.value}

    def batch(self, rows: Tensors) -> Tensors:
        """[sample, ...], or with memory [sequence, time, ...]. `labels` are in the student's units."""
        policy = self.policy
        policy.encoder.observe(rows)
        fields = as_fields("features", policy.encoder.segments(rows)) | {"starts": fresh_starts(rows)}
        fields |= {name: rows[name] for name in ("actions", *extra_fields(rows))}
        if policy.mask is not None:
            fields[policy.mask.field] = rows[policy.mask.field]
        batch = acted_on(fields, self._length)
        batch["labels"] = policy.head.scaler.inverse(self.teacher(rows, policy.env_actions(rows["actions"])))
        batch["valid"] = valid_or_timed_out(rows).float()
        return as_samples(batch, self._length)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        head, labels = self.policy.head, batch["labels"]
        outputs = self.policy.outputs(features(batch), batch)
        log_probs = head.log_prob_and_entropy(outputs, labels)[0].flatten()
        # A teacher that ignores the action mask may choose what the student cannot.
        weights = mask_weights(batch["valid"].flatten() * (log_probs > NEVER / 2))
        loss = -log_probs.dot(weights)

        greedy = head.actions(outputs.detach(), None)
        errors = (greedy - labels).abs() if labels.is_floating_point() else (greedy != labels).float()
        return loss, {"policy_loss": loss, "action_error": errors.mean(-1).flatten().dot(weights)}

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        vars(self)["batch"] = wrap(self.batch)

    def changeable_keys(self) -> dict[str, Key]:
        return optimizer_keys(self.optimizer) | plain_keys("epochs")

    def idle_keys(self) -> dict[str, str]:
        idle = (
            {} if self._length else dict.fromkeys(("sequence_length", "memory_head"), "with agent.memory=0")
        )
        if not any(isinstance(module, GaussianHead) for module in self.policy.modules()):
            idle["log_std_init"] = "without Box actions"
        return idle
