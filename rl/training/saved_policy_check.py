"""Checking that the policy which a run saves acts like the policy that it trains."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rl.config.agents import build_agent
from rl.config.nodes import Config, agent_node, located, recipe
from rl.core.agent import Agent, Policy
from rl.core.errors import ConfigError
from rl.core.rows import Tensors
from rl.core.settings import Settings
from rl.core.spec import EnvSpec
from rl.runs.saved_policy import acting_spec
from rl.state.attributes import IN_WEIGHTS, PROBE, Attributes, set_weights
from rl.state.probes import Observations, Probe, are_close, misfit, outputs
from rl.state.random_streams import global_streams_kept
from rl.state.replicas import differences, global_hooks, hooks, structure, unlike
from rl.state.rollback import Rollback
from rl.system import distributed


class SavedPolicyCheck:
    """Builds the policy again from the config, and compares the two on the newest observations.

    Build the check before any callback has run. If the policies differ, `fail` is called with the error.
    """

    def __init__(
        self,
        agent: Agent,
        config: Config,
        settings: Settings,
        spec: EnvSpec,
        fail: Callable[[Exception], None],
    ) -> None:
        self._config, self._settings, self._fail = config, settings, fail
        self._agent, self._spec = agent, EnvSpec.from_json(spec.to_json())
        self._observations, self.attributes = Observations(), Attributes(agent.policy)
        self._unseen = spec.observation_fields.keys() - acting_spec(agent.policy, spec).observation_fields
        self._copy: Policy | None = None
        self._stored: Probe | None = None
        modules = list(agent.policy.modules())
        code = [value for module in modules for value in vars(module).values() if callable(value)]
        code += [hook for module in modules for table in hooks(module) for hook in table.values()]
        code += [type(agent), *map(type, modules), located(config["net"]["_target_"], "net")]
        self._as_built = Rollback(*code, but=(*agent.modules(), *agent.buffers()))

    def resume(self, weights: dict[str, Any]) -> None:
        """Until a round brings new observations, the check uses the probe in the checkpoint's weights."""
        self._stored = copy.deepcopy(weights.get(PROBE))

    def observe(self, rows: Tensors) -> None:
        """Checks the first round at once, so that a change made in `on_start` is refused early."""
        first = not self._observations
        self._observations.add(rows)
        if first:
            self.weights()

    def weights(self) -> dict[str, Any]:
        """Runs the check, and returns what to save: weights, changed attributes and a probe.

        Every rank must call this.
        """
        probe, noisy = self._stored, self._settings.eval.stochastic
        if self._observations:
            probe = self._observations.probe(self._agent.policy, noisy, with_infos=False)
        if probe and self._unseen:  # A saved policy gets none of these fields, so the check gives it none.
            probe = probe | {"step": {n: f for n, f in probe["step"].items() if n not in self._unseen}}
        error = self._error(probe) if self._observations or probe else None
        if distributed.all_reduce_max(error is not None):
            self._fail(error or ConfigError("The saved policy would differ on another rank; see its output."))
        return self._weights() | ({PROBE: probe} if probe else {})

    def _weights(self) -> dict[str, Any]:
        changes = self.attributes.changes(and_arrays=True)
        return self._agent.policy.state_dict() | ({IN_WEIGHTS: changes} if changes else {})

    def _error(self, probe: Probe | None) -> ConfigError | None:
        live = self._agent.policy
        causes: list[str] = []
        lost: list[str] = []
        same_arithmetic = probe is not self._stored and all(p.is_cpu for p in self._agent.parameters())
        try:
            policy = self._copy = self._copy or self._built()
            weights, causes = self._weights(), differences(structure(live), structure(policy))
            wanted = outputs(live, probe) if causes and probe and same_arithmetic else None
            with self._as_in_a_new_process():
                lost = set_weights(policy, weights)
                found = "is built otherwise" if lost or causes else None
                found = misfit(policy, probe, same_arithmetic) if probe else found
                if not found and probe and wanted and not are_close(wanted, outputs(policy, probe)):
                    found = "has networks that give other outputs"
        except Exception as error:
            found = f"cannot be built again ({' '.join(str(error).split())[:200]})"
        if found is None:
            return None
        causes += [f"the attribute {name}, which cannot be saved" for name in lost]
        return unlike(f"The saved policy {found}", causes + self._as_built.changed())

    @global_streams_kept()
    def _built(self) -> Policy:
        make, cpu = recipe(agent_node(self._config), "agent"), torch.device("cpu")
        with self._as_in_a_new_process():
            policy = build_agent(make, self._config, self._spec, cpu, self._settings.first_seed).policy
            self.attributes.note_unlike(policy)
        return policy.requires_grad_(False).eval()

    @contextlib.contextmanager
    def _as_in_a_new_process(self) -> Iterator[None]:
        """Suspends global hooks, and puts back the class attributes and globals that the run began with."""
        hooked = Rollback(*global_hooks())
        self._as_built.restore()  # Each call swaps the saved values with the present ones.
        try:
            for table in global_hooks():
                table.clear()
            yield
        finally:
            self._as_built.restore()
            hooked.restore()
