"""Trees of an env's attributes: the rules for Gymnasium's and MuJoCo's objects."""

from typing import Any

import numpy as np
from gymnasium import Space

from rl.envs.checks.api import FirstCall
from rl.state.introspection import members, module_of
from rl.state.trees import Path, Reader, Tree, digest

# Gymnasium's records of how an env was made, its renderer and its timings. No step depends on these.
_IGNORED = {"_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "_np_random_seed"}
_IGNORED |= {"mujoco_renderer", "episode_start_time", "time_queue"}
_SIMULATION = (
    *("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("mocap_pos", "mocap_quat", "eq_active", "qacc_warmstart", "userdata"),
)


def env_members(value: Any) -> dict[str, Any]:
    """An object's attributes, without Gymnasium's records and the checks of the first `reset` and `step`."""
    found = members(value)
    for name in ("reset", "step"):
        if isinstance(found.get(name), FirstCall) and (replaced := found.pop(name).replaced):
            found[name] = replaced
    return {name: member for name, member in found.items() if name not in _IGNORED}


class EnvReader(Reader):
    """With `saving`, the trees are for restoring, and otherwise for comparing.

    A space's random generator is saved but never compared, because envs often share a space.
    """

    def __init__(self, hash_large: bool = True, by_state_dict: bool = True, saving: bool = False) -> None:
        super().__init__(hash_large and not saving, by_state_dict)
        self._saving = saving

    def _reference(self, value: Any, path: Path) -> Tree:
        return ("name", "EnvSpec") if type(value).__name__ == "EnvSpec" else super()._reference(value, path)

    def _content(self, value: Any, path: Path) -> Tree:
        name = type(value).__name__
        if name not in ("MjModel", "MjOption", "MjData") or not module_of(type(value)).startswith("mujoco"):
            return super()._content(value, path)
        if name == "MjData":  # Replaying the episode restores the simulation, so it is only compared.
            return "name", digest(tuple(np.asarray(getattr(value, key)).tobytes() for key in _SIMULATION))
        public = {key: getattr(value, key) for key in dir(value) if key[0] != "_"}
        fields = {k: v for k, v in public.items() if isinstance(v, (int, float, np.ndarray)) or k == "opt"}
        return self._object(value, fields, path)

    def _members(self, value: Any) -> dict[str, Any]:
        return env_members(value)

    def _object(self, value: Any, fields: dict[str, Any], path: Path) -> Tree:
        if isinstance(value, Space) and not self._saving:
            fields.pop("_np_random", None)
        return super()._object(value, {name: fields[name] for name in sorted(fields)}, path)
