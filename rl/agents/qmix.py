"""QMIX (Rashid et al., 2018): VDN whose sum is replaced by a monotonic network of the global state s.

With the utilities Q [time, batch, agent], and hypernetworks that compute each W and b from s:

    Q_team = |W_2(s)| elu(|W_1(s)| Q + b_1(s)) + b_2(s)
"""

from typing import Any

from torch import Tensor

from rl.agents.vdn import VDN
from rl.core.checks import Count, Flag, checked
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor
from rl.nets.target import Target
from rl.nets.teams import Mixer


class QMIX(VDN):
    """conf/agent/qmix.yaml explains the arguments."""

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        mixer: Count = 32,
        hypernetwork: Count = 64,
        normalize_observations: Flag = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, net, normalize_observations=normalize_observations, **kwargs)
        self.needs = self.needs._replace(state=True)
        self.state = Preprocessor(spec, normalize_observations, state=True)
        self.mixer = Mixer(self.state.size, spec.num_agents, mixer, hypernetwork)
        self.target_mixer = Target(self.mixer)
        self.optimizer.expect(self.mixer)

    def observe(self, rows: Tensors) -> None:
        super().observe(rows)
        self.state.observe(rows)

    def mix(self, utilities: Tensor, observations: Tensors, for_target: bool = False) -> Tensor:
        values: Tensor = (self.target_mixer if for_target else self.mixer)(
            utilities, self.state(observations)
        )
        return values

    def update_targets(self) -> None:
        super().update_targets()
        self.target_mixer.follow(self.tau)
