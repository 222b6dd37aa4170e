"""DQN with another loss:

python train.py --config-dir examples env=cartpole agent=dqn agent._target_=log_cosh_dqn.LogCoshDQN
"""

import math

from torch import Tensor
from torch.nn.functional import softplus

from rl.agents.dqn import DQN
from rl.core.rows import Tensors, Transitions


class LogCoshDQN(DQN):
    def loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        values, targets = self.values_and_targets(batch)
        errors = targets - values
        log_cosh = errors + softplus(-2 * errors) - math.log(2)
        # The weights and "td_errors" are what buffer=per needs.
        return (batch.weights * log_cosh).mean(), {"td_errors": errors, "q": values.mean()}
