"""A resume or a warm start must scale observations and actions as the stored networks expect."""

from pathlib import Path
from typing import Any

import numpy as np

from rl.core.bounds import brightest, origin
from rl.core.errors import ConfigError
from rl.core.layout import difference
from rl.core.spec import EnvSpec
from rl.runs.checkpoints import Checkpoints


def as_stored(spec: EnvSpec, saved: dict[str, Any] | None, init_from: object) -> EnvSpec:
    """The env's spec, with the stored run's way of scaling. A resume, from `saved`, keeps its roles too."""
    if saved is None and not init_from:
        return spec
    checkpoint = saved or Checkpoints(Path(str(init_from)).expanduser()).load("final", ("blueprint",))
    stored = EnvSpec.from_json(checkpoint["blueprint"]["spec"])
    spec = spec.read_by_dtype() if stored.is_read_by_dtype else spec
    spec = spec.with_roles(stored.actor_keys, stored.critic_keys) if saved else spec
    fits = not difference(spec.observation_space, stored.observation_space, box_bounds=False)
    if saved is None and fits and stored.agents == spec.agents:
        _refuse_other_bounds(stored, spec, f"With init_from={init_from}, the env")
    return spec


def _refuse_other_bounds(stored: EnvSpec, spec: EnvSpec, what: str) -> None:
    """The new agent scales by this env's bounds, so they must match. `warm_start` checks the shapes."""
    for before, now in zip(stored.own_action_spaces, spec.own_action_spaces, strict=True):
        if not difference(now, before, box_bounds=False) and (found := difference(now, before)):
            raise ConfigError(
                f"{what} has other bounds for its actions than the policy is for ({found}), so the same "
                "outputs would be other actions. Give it the old bounds, as with Gymnasium's RescaleAction."
            )
    fields = stored.observation_fields | stored.state_fields
    for name, (_, now, _) in (spec.observation_fields | spec.state_fields).items():
        before = fields[name].space if name in fields else now
        alike = brightest(before) == brightest(now) and np.array_equal(origin(before), origin(now))
        if before.shape == now.shape and not alike:
            raise ConfigError(
                f"{what} has {name} in {now}, and the policy is for {before}. The same values would be "
                "other features. Give it the old bounds, as with Gymnasium's RescaleObservation."
            )
