"""`vec=external`: a vector env that is not ours, in any autoreset mode."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv

from rl.core import checks
from rl.core.errors import ConfigError, SubEnvContractError
from rl.core.layout import Layout, MisfitError
from rl.core.rows import FINAL, Tensors
from rl.core.spec import EnvSpec
from rl.envs.calls import FIX, not_restored
from rl.envs.contract import as_array
from rl.envs.layers import saves_itself
from rl.envs.streams import Streams
from rl.envs.wrapped import refuse_running_statistics
from rl.vec.base import BlockVectorEnv
from rl.vec.infos import merged
from rl.vec.tensors import VectorTensors

log = logging.getLogger(__name__)

_TAKE_A_SEED_EACH = (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv, BlockVectorEnv)


def autoreset_mode_of(value: Any) -> AutoresetMode:
    """By any of its spellings, such as SameStep or same_step."""
    modes = {mode.name.lower(): mode for mode in AutoresetMode}
    spelt = {spelling: name for name, mode in modes.items() for spelling in (mode, mode.value, mode.name)}
    return modes[checks.one_of("autoreset_mode", spelt.get(value, value), modes)]


class ExternalEnvs(VectorTensors):
    """`env(num_envs=...)` makes the vector env. `autoreset_mode` is for one that does not state its own.

    One that is reset within the step, by itself or by us, gives rows with `final` fields.
    """

    restarts = 0

    def __init__(
        self, env: Callable[..., Any], device: torch.device, num_envs: int, autoreset_mode: Any = None
    ) -> None:
        wanted = None if autoreset_mode is None else autoreset_mode_of(autoreset_mode)
        self._streams = Streams()
        with self._streams:
            self._vec: Any = env(num_envs=checks.whole("num_envs", num_envs))
        try:
            self._check(num_envs, wanted)
        except ConfigError:
            getattr(self._vec, "close", bool)()
            raise
        spaces = self._vec.single_observation_space, self._vec.single_action_space
        super().__init__(EnvSpec(*spaces, self._vec.num_envs), device)
        self._spare_seeds: list[int] | None = None
        self._seed_is_checked = False

    def _check(self, num_envs: int, wanted: AutoresetMode | None) -> None:
        vec = self._vec
        if not isinstance(vec, VectorEnv):
            raise ConfigError(
                f"vec=external needs an env._target_ that returns a gymnasium.vector.VectorEnv, "
                f"not {type(vec).__name__}."
            )
        self._name = type(vec.unwrapped).__name__
        if vec.num_envs != num_envs:
            raise ConfigError(f"{self._name} has {vec.num_envs} sub-envs. Set vec.num_envs to that.")
        stated = getattr(vec.unwrapped, "autoreset_mode", None) or vec.metadata.get("autoreset_mode")
        stated = stated and autoreset_mode_of(stated)
        if not (mode := stated or wanted):
            raise ConfigError(
                f"{self._name} does not state its autoreset mode in metadata['autoreset_mode']. Give it as "
                "vec.autoreset_mode=next_step, same_step or disabled."
            )
        if wanted not in (None, mode):
            raise ConfigError(
                f"{self._name} states the autoreset mode {mode.value}. Leave out vec.autoreset_mode."
            )
        self._mode = mode
        layers = [vec]
        while isinstance(layers[-1], gymnasium.vector.VectorWrapper):
            layers.append(layers[-1].env)
        refuse_running_statistics(iter(layers), strict=True)

    def _seeded(self, seeds: list[int]) -> Any:
        each = isinstance(self._vec.unwrapped, _TAKE_A_SEED_EACH)
        with self._streams:
            self._streams.seed(seeds[0])
            observations, infos = self._vec.reset(seed=seeds if each else seeds[0] % 2**31)
        return self._copied(observations), infos

    def reset(self, seeds: list[int]) -> Tensors:
        observations, infos = self._seeded(seeds)
        if not self._seed_is_checked:
            self._seed_is_checked, first = True, observations
            observations, infos = self._seeded(seeds)
            if not data_equivalence(first, observations, exact=True):
                _note(f"{self._name} does not follow its seed, so this run cannot be repeated.")
        self._spare_seeds = None
        arrays = self._first_arrays(observations, infos)
        return self._tensors(arrays if self._mode is AutoresetMode.NEXT_STEP else arrays | self._finals({}))

    def _copied(self, observations: Any) -> Any:
        """It may write its next step into the same arrays, or give tensors."""
        layout, count = self.spec.layout, self.spec.num_envs
        try:
            parts = zip(layout.leaves, layout.split(observations), strict=True)
            return layout.join([leaf.checked(as_array(part), count).copy() for leaf, part in parts])
        except MisfitError as misfit:
            raise ConfigError(f"{self._name} gave a batch that does not fit: observation{misfit}.") from None

    def _stepped(self, actions: Any) -> Any:
        with self._streams:
            observations, *outcome, infos = self._vec.step(actions)
        rewards, terminated, truncated = (as_array(each).reshape(self.spec.num_envs) for each in outcome)
        return self._copied(observations), rewards, terminated.astype(bool), truncated.astype(bool), infos

    def step(self, env_actions: torch.Tensor) -> Tensors:
        self._steps += 1
        if self._spare_seeds is not None:
            return self.reset(self._spare_seeds)
        actions, layout = env_actions.cpu().numpy()[:, 0], self.spec.action_layout
        actions = layout.from_flat(actions) if layout.nested else actions.astype(layout.space.dtype)
        observations, rewards, terminated, truncated, infos = self._stepped(actions)
        ended = terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            first, self._finished = self._finished, ended
            self._note_outcomes(infos, ended)
            return self._tensors(self._arrays(observations, rewards, terminated, truncated, first, infos))

        finals, timeouts = {}, np.flatnonzero(truncated & ~terminated).tolist()
        if self._mode is AutoresetMode.SAME_STEP:
            last = infos.get("final_obs", infos.get("final_observation"))
            finals = (
                {} if last is None else {index: _entry(last, index, self.spec.layout) for index in timeouts}
            )
            if timeouts and last is None:
                _note(
                    f"{self._name} gives no info['final_obs'], so a time-out's last step is not learned from."
                )
            infos = _with_final_infos(infos, ended)
        elif ended.any():
            finals = {index: _entry(observations, index, self.spec.layout) for index in timeouts}
            with self._streams:
                observations = self._copied(self._vec.reset(options={"reset_mask": ended.copy()})[0])
        self._note_outcomes(infos, ended)
        arrays = self._arrays(observations, rewards, terminated, truncated, ended, infos)
        return self._tensors(arrays | self._finals(finals))

    def _finals(self, observations: dict[int, Any]) -> dict[str, np.ndarray]:
        spec = self.spec
        known = np.zeros((spec.num_envs, 1), np.bool_)
        fields = {
            f"{FINAL}.{name}": np.zeros(
                (spec.num_envs, 1, *(spec.observation_fields[name].space.shape or ())), kind
            )
            for name, kind in self._dtypes
        }
        for index, observation in observations.items():
            known[index] = True
            for field, part in zip(fields.values(), spec.layout.split(observation), strict=True):
                field[index, 0] = as_array(part)
                if not np.isfinite(field[index]).all():
                    raise SubEnvContractError(index, "gave a non-finite last observation. Fix the env.")
        return fields | {FINAL: known}

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """A method of the vector env itself, with one result, or else of its sub-envs."""
        with self._streams:
            if callable(own := getattr(self._vec, method, None)):
                return [own(*args, **kwargs)]
            if not hasattr(self._vec.unwrapped, "call"):
                raise ConfigError(f"{self._name} has no method {method!r}, and cannot call its sub-envs.")
            return list(self._vec.unwrapped.call(method, *args, **kwargs))

    def state_dict(self) -> dict[str, Any]:
        with self._streams:
            saves = saves_itself(self._vec) and self._spare_seeds is None
            own = {"state": self._vec.state_dict(), "streams": self._streams.state_dict()} if saves else {}
        return own | {"steps": self._steps, "finished": self._finished}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        self._steps = state["steps"]
        if "state" not in state:
            self._spare_seeds = seeds
            return [not_restored(f"{self._name} saves no state, and starts new episodes. {FIX}")]
        self._seeded(seeds)
        with self._streams:
            self._vec.load_state_dict(state["state"])
            self._streams.load_state_dict(state["streams"])
        self._finished = np.array(state["finished"])
        return []

    def close(self) -> None:
        with self._streams, contextlib.suppress(Exception):  # One that has failed may fail again.
            self._vec.close()


@functools.cache
def _note(message: str) -> None:
    log.warning("%s", message)


def _entry(batch: Any, index: int, layout: Layout) -> Any:
    """One sub-env's observation, from a batch or from an array of observations."""
    if not layout.nested or isinstance(batch, (list, np.ndarray)):
        return batch[index]
    return layout.join([part[index] for part in layout.split(batch)])


def _with_final_infos(infos: dict[str, Any], ended: np.ndarray) -> dict[str, Any]:
    """For the sub-envs that have ended, their last step's infos in place of their reset's."""
    last = infos.get("final_info")
    if last is None:
        return infos
    if not isinstance(last, dict):  # Before Gymnasium 1.0 it was one dict for each sub-env.
        last = merged([(index, last[index]) for index in np.flatnonzero(ended).tolist()], len(ended))
    return _overlaid({key: v for key, v in infos.items() if "final_" not in key}, last, ended)


def _overlaid(infos: dict[str, Any], last: dict[str, Any], ended: np.ndarray) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in (key for key in infos | last if not (key.startswith("_") and key[1:] in infos | last)):
        masks = [own.get(f"_{key}", np.full(len(ended), key in own)) for own in (infos, last)]
        found[f"_{key}"] = np.where(ended, masks[1], masks[0])
        if key not in infos or key not in last:
            found[key] = (infos | last)[key]
        elif isinstance(last[key], dict):
            found[key] = _overlaid(infos[key], last[key], ended)
        else:
            found[key] = [(last if over else infos)[key][index] for index, over in enumerate(ended)]
    return found
