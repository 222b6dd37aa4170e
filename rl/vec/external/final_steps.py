"""Separates an episode's last step from the reset that an external vector env merges into it."""

from collections.abc import Container
from typing import Any

import numpy as np

from rl.core.layout import Layout
from rl.vec.backends.infos import merged


def entry(batch: Any, index: int, layout: Layout) -> Any:
    """One sub-env's observation, from a batch or from an array of observations."""
    if not layout.nested or isinstance(batch, (list, np.ndarray)):
        return batch[index]
    return layout.join([part[index] for part in layout.split(batch)])


def as_columns(infos: Any) -> dict[str, Any]:
    """Infos in Gymnasium's vector format, also from a list of dicts, as `DictInfoToList` gives."""
    if isinstance(infos, dict):
        return infos
    return merged([(index, info) for index, info in enumerate(infos) if info], len(infos))


def infos_before_reset(
    infos: dict[str, Any], ended: np.ndarray, reset_keys: Container[str]
) -> dict[str, Any]:
    """The infos of the step itself, where same-step autoreset has replaced them with the reset's.

    A key that no reset gives comes from a vector wrapper, and belongs to the step.
    """
    if infos.get("final_info") is None:
        return infos
    last = as_columns(infos["final_info"])
    outer = {key: value for key, value in infos.items() if key.lstrip("_") not in ("final_obs", "final_info")}
    return overlaid(
        outer, {key: value for key, value in outer.items() if key not in reset_keys} | last, ended
    )


def overlaid(infos: dict[str, Any], others: dict[str, Any], where: np.ndarray) -> dict[str, Any]:
    """Takes `others` for the sub-envs that `where` marks, and `infos` for the rest."""
    found: dict[str, Any] = {}
    for key in (key for key in infos | others if not (key.startswith("_") and key[1:] in infos | others)):
        masks = [source.get(f"_{key}", np.full(len(where), key in source)) for source in (infos, others)]
        found[f"_{key}"] = np.where(where, masks[1], masks[0])
        if key not in infos or key not in others:
            found[key] = (infos | others)[key]
        elif isinstance(others[key], dict):
            found[key] = overlaid(infos[key], others[key], where)
        elif np.ndim(others[key]):
            found[key] = [(others if marked else infos)[key][index] for index, marked in enumerate(where)]
    return found


class MaskOption(dict[str, Any]):
    """Keeps `reset_mask` when Gymnasium pops it, or vector wrappers would reset every sub-env's counts."""

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)
