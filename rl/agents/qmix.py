"""QMIX (Rashid et al., 2018): VDN whose sum is a monotonic network that reads the global state."""

from typing import Any

from torch import Tensor

from rl.agents.vdn import VDN
from rl.core import checks
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor
from rl.nets.target import Target
from rl.nets.teams import Mixer


class QMIX(VDN):
    """conf/agent/qmix.yaml explains the arguments."""

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        mixer: int = 32,
        hypernetwork: int = 64,
        normalize_observations: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, net, normalize_observations=normalize_observations, **kwargs)
        self.needs = self.needs._replace(state=True)
        self.state = Preprocessor(spec, normalize_observations, state=True)
        sizes = checks.whole("mixer", mixer), checks.whole("hypernetwork", hypernetwork)
        self.mixer = Mixer(self.state.size, spec.num_agents, *sizes)
        self.target_mixer = Target(self.mixer)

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
