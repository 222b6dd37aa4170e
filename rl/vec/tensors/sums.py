"""`log.info_sum` on a Gymnasium vector env: sums of infos over each episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl.core.errors import SubEnvContractError
from rl.core.outcomes import Outcome, sum_names, summed_keys
from rl.envs.checks.api import BreachError
from rl.vec.tensors.from_infos import column, number


class InfoSums:
    """`saved` is an earlier `state_dict`. The running episodes report no sum that it lacks."""

    def __init__(self, outcome_keys: Sequence[str], num_envs: int, saved: Any = None) -> None:
        self.keys, self._num_envs = summed_keys(outcome_keys), num_envs
        fresh = np.full(num_envs, 0.0 if saved is None else np.nan)
        names = (name for key in self.keys for name in sum_names(key))
        self._open = {name: np.array((saved or {}).get(name, fresh)) for name in names}

    def add(self, infos: dict[str, Any]) -> None:
        for key in self.keys:
            given = np.isfinite(values := self._values(infos, key))
            total, count = sum_names(key)
            self._open[total] += np.where(given, values, 0.0)
            self._open[count] += given

    def add_shares(self, infos: dict[str, Any]) -> None:
        """Adds what `TeamEnv` gives: each sum's increase, averaged over the agents."""
        for name in self._open.keys() & infos.keys():
            self._open[name] += self._values(infos, name, absent=0.0)

    def _values(self, infos: dict[str, Any], key: str, absent: float = np.nan) -> np.ndarray:
        values, given = column(infos, key)
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf":
            return np.where(given, values, absent)
        found = np.full(self._num_envs, absent)
        for index in range(0 if values is None else self._num_envs):
            try:
                found[index] = number(infos, key, index, key).get(key, absent)
            except BreachError as breach:
                raise SubEnvContractError(index, f"{breach.what}. log.info_sum takes numbers.") from None
        return found

    def add_to(self, outcomes: dict[int, Outcome], chosen: np.ndarray) -> dict[int, Outcome]:
        for index in chosen.nonzero()[0].tolist() if self.keys else ():
            outcomes.setdefault(index, {}).update({n: sums.item(index) for n, sums in self._open.items()})
        return outcomes

    def end_step(self, first: np.ndarray, ended: np.ndarray, outcomes: dict[int, Outcome]) -> None:
        """Adds to the `outcomes` of the episodes that ended. What a reset's info has added is dropped."""
        if (marked := first | ended).any():
            self.add_to(outcomes, ended)
            for sums in self._open.values():
                sums[marked] = 0.0

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: sums.copy() for name, sums in self._open.items()}
