"""Entries of the envs' infos as fields of a step."""

from typing import Any

import numpy as np

from rl.core.envs import INFO, InfoShapes
from rl.core.errors import SubEnvContractError
from rl.core.spec import EnvSpec
from rl.envs.contract import BreachError, numbers


def info_fields(infos: dict[str, Any], shapes: InfoShapes, spec: EnvSpec) -> dict[str, np.ndarray]:
    """[env, agent, ...] from a vector env's infos, and NaN where a sub-env gave none."""
    fields = {}
    for key, shape in shapes.items():
        fields[INFO + key] = field = np.full((spec.num_envs, spec.num_agents, *shape), np.nan, np.float32)
        if key not in infos:
            continue
        values, given = infos[key], infos[f"_{key}"]
        if f"__{key}" in infos:  # It has taken the place of the mask.
            cause = f"gave info[{'_' + key!r}], which hides who gave info[{key!r}]. Rename one."
            raise SubEnvContractError(int(infos[f"__{key}"].argmax()), cause)
        own = field if spec.team else field[:, 0]
        if type(values) is np.ndarray and values.dtype.kind in "biuf" and values.shape == own.shape:
            own[given] = values[given]
            continue
        for index in np.flatnonzero(given).tolist():
            value = dict.fromkeys(values, ...) if isinstance(values, dict) else values[index]
            try:
                own[index] = numbers(f"info[{key!r}]", value, own.shape[1:])
            except BreachError as breach:
                raise SubEnvContractError(index, f"{breach.what}.") from None
    return fields
