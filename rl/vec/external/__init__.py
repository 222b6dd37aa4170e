"""`vec=external`: any Gymnasium vector env that the user supplies, in any autoreset mode."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers

from rl.core import checks
from rl.core.errors import ConfigError, SubEnvContractError, warn_once
from rl.core.layout import MisfitError
from rl.core.rows import FINAL, Tensors
from rl.core.spec import EnvSpec
from rl.envs.checks.api import as_array
from rl.envs.checks.running_statistics import refuse_running_statistics, statistics_message
from rl.envs.gym import needs_older_mujoco
from rl.envs.wrapper_stack import layers, time_limit
from rl.envs.wrappers import frame_stack
from rl.state.env_streams import Streams
from rl.state.introspection import saves_itself
from rl.vec.backends.base import BlockVectorEnv
from rl.vec.backends.infos import detached
from rl.vec.external.final_steps import MaskOption, as_columns, entry, infos_before_reset, overlaid
from rl.vec.external.gymnasium_patches import patch_vector_env, patching_async_children
from rl.vec.snapshots.calls import FIX, not_restored
from rl.vec.tensors import VectorTensors
from rl.vec.tensors.checks import MaskedRewards
from rl.vec.tensors.from_infos import info_fields

_MADE_OF_SINGLE_ENVS = (SyncVectorEnv, gymnasium.vector.AsyncVectorEnv, BlockVectorEnv)
_STATELESS = (wrappers.ClipAction, wrappers.RescaleAction, wrappers.ClipReward, wrappers.FlattenObservation)


def autoreset_mode_of(value: Any) -> AutoresetMode:
    """The mode for any of its spellings, such as SameStep or same_step."""
    modes = {mode.name.lower(): mode for mode in AutoresetMode}
    spelt = {spelling: name for name, mode in modes.items() for spelling in (mode, mode.value, mode.name)}
    return modes[checks.one_of("autoreset_mode", spelt.get(value, value), modes)]


class ExternalEnvs(VectorTensors):
    """`env(num_envs=...)` makes the vector env. Give `autoreset_mode` if the vector env does not state one.

    With same-step or disabled autoreset, an episode's last observation has no row, so the rows have `final`
    fields.
    """

    restarts = 0

    def __init__(
        self, env: Callable[..., Any], device: torch.device, num_envs: int, autoreset_mode: Any = None
    ) -> None:
        wanted = None if autoreset_mode is None else autoreset_mode_of(autoreset_mode)
        self._streams = Streams()
        with self._streams, patching_async_children(), needs_older_mujoco():
            self._vec: Any = env(num_envs=checks.whole("num_envs", num_envs))
        try:
            self._check(num_envs, wanted)
        except ConfigError:
            getattr(self._vec, "close", bool)()
            raise
        vec, finals = self._vec, self._mode is not AutoresetMode.NEXT_STEP
        patch_vector_env(vec.unwrapped)
        stacks = set(map(frame_stack, vec.envs)) if type(vec) is SyncVectorEnv and not finals else set()
        spaces = vec.single_observation_space, vec.single_action_space
        stack = stacks.pop() if len(stacks) == 1 else None
        super().__init__(EnvSpec(*spaces, vec.num_envs, frame_stack=stack, finals=finals), device)
        self.time_limit = time_limit(vec.unwrapped) or _inner_time_limit(vec.unwrapped)
        fix = "Use next-step autoreset, give info['final_obs'] as observations are given, or terminate there."
        self._masked = MaskedRewards(self._name, fix) if self._mode is AutoresetMode.SAME_STEP else None
        self._pending_reset: list[int] | None = None  # Its seeds, after a restore that had no state.
        self._probed = self._wrapper_changes = False
        self._reset_keys: set[str] = set()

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
        stack = [vec]
        while isinstance(stack[-1], gymnasium.vector.VectorWrapper):
            stack.append(stack[-1].env)
        refuse_running_statistics(stack + _inner_layers(vec.unwrapped), strict=True)
        self._saver: Any = next(layer for layer in stack if type(layer) not in _STATELESS)

    def _seeded_reset(self, vec: Any, seeds: list[int]) -> Any:
        each = isinstance(vec.unwrapped, _MADE_OF_SINGLE_ENVS)
        with self._streams:
            self._streams.seed(seeds[0])
            observations, infos = vec.reset(seed=seeds if each else seeds[0] % 2**31)
        return copy.deepcopy(observations), as_columns(infos)

    def _probe(self, seeds: list[int]) -> None:
        """Finds out by resets whether the env follows its seed, and whether wrappers change observations."""
        vec, self._probed = self._vec, True
        (first, infos), (second, _) = (self._seeded_reset(vec, seeds) for _ in range(2))
        self._reset_keys = set(infos)
        if not data_equivalence(self._copied(first), self._copied(second), exact=True):
            warn_once(f"{self._name} does not follow its seed, so this run cannot be repeated.")
        elif self._mode is AutoresetMode.SAME_STEP and vec is not vec.unwrapped:
            inner, self._wrapper_changes = self._seeded_reset(vec.unwrapped, seeds)[0], True
            # The inner observation may not even fit the wrapper's space.
            with contextlib.suppress(ConfigError):
                self._wrapper_changes = not data_equivalence(
                    self._copied(first), self._copied(inner), exact=True
                )

    def reset(self, seeds: list[int]) -> Tensors:
        if not self._probed:
            self._probe(seeds)
        observations, infos = self._seeded_reset(self._vec, seeds)
        self._pending_reset = None
        arrays = self._first_arrays(self._copied(observations), infos)
        return self._tensors(arrays | self._finals({}, infos) if self.spec.finals else arrays)

    def _copied(self, observations: Any) -> Any:
        """Copies the observations into new arrays. The vector env may reuse its arrays, or give tensors."""
        layout, count = self.spec.layout, self.spec.num_envs
        try:
            parts = zip(layout.leaves, layout.split(observations), strict=True)
            return layout.join([leaf.checked(as_array(part), count).copy() for leaf, part in parts])
        except MisfitError as misfit:
            raise ConfigError(f"{self._name} gave a batch that does not fit: observation{misfit}.") from None

    def _step_vec(self, actions: Any) -> Any:
        with self._streams:
            observations, *outcome, infos = self._vec.step(actions)
        rewards, terminated, truncated = (as_array(each).reshape(self.spec.num_envs) for each in outcome)
        flags = terminated.astype(bool), truncated.astype(bool)
        return self._copied(observations), rewards.copy(), *flags, as_columns(infos)

    def step(self, env_actions: torch.Tensor) -> Tensors:
        self._steps += 1
        if self._pending_reset is not None:
            return self.reset(self._pending_reset)
        actions, layout = env_actions.cpu().numpy()[:, 0], self.spec.action_layout
        actions = layout.from_flat(actions.copy()) if layout.nested else actions.astype(layout.space.dtype)
        observations, rewards, terminated, truncated, infos = self._step_vec(actions)
        ended = terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            first, self._finished = self._finished, ended
            self._note_outcomes(infos, ended)
            return self._tensors(self._arrays(observations, rewards, terminated, truncated, first, infos))

        last, last_infos, timeouts = observations, infos, np.flatnonzero(truncated & ~terminated).tolist()
        if self._mode is AutoresetMode.SAME_STEP:
            last = self._final_observations(infos) if timeouts else None
            last_infos = infos_before_reset(infos, ended, self._reset_keys)
        elif ended.any():
            last_infos = detached(infos)
            observations, infos = self._reset_ended(observations, ended)
            infos = overlaid(last_infos, infos, ended)
        finals = {} if last is None else {index: entry(last, index, self.spec.layout) for index in timeouts}
        self._note_outcomes(last_infos, ended)
        arrays = self._arrays(observations, rewards, terminated, truncated, ended, infos)
        return self._tensors(arrays | self._finals(finals, last_infos))

    def _final_observations(self, infos: dict[str, Any]) -> Any:
        last = infos.get("final_obs", infos.get("final_observation"))
        if last is not None and not self._wrapper_changes:
            return last
        cause = (
            f"{self._name} gives no info['final_obs']"
            if last is None
            else f"A wrapper changes {self._name}'s observations, and maybe not its info['final_obs']"
        )
        warn_once(f"{cause}, so a time-out's last step is not learned from. Next-step autoreset avoids that.")
        return None

    def check(self, rows: Tensors) -> None:
        super().check(rows)
        if self._masked is not None:
            self._masked.watch(rows)
            self._masked.judge()
            if rows[FINAL].any():  # The env gives its last observations, so nothing is masked.
                self._masked = None

    def _reset_ended(self, before: Any, ended: np.ndarray) -> tuple[Any, dict[str, Any]]:
        with self._streams:
            observations, infos = self._vec.reset(options=MaskOption(reset_mask=ended.copy()))
        observations, split = self._copied(observations), self.spec.layout.split
        parts = zip(split(before), split(observations), strict=True)
        bare = self._vec is self._vec.unwrapped  # A wrapper may add noise.
        if bare and not all(np.array_equal(old[~ended], new[~ended]) for old, new in parts):
            raise ConfigError(
                f"{self._name} has autoreset disabled, and its reset also changed sub-envs that "
                "options['reset_mask'] leaves out. Make it reset only those that the mask marks."
            )
        return observations, as_columns(infos)

    def _finals(self, observations: dict[int, Any], infos: dict[str, Any]) -> dict[str, np.ndarray]:
        """The `final` fields, from the last observations of the sub-envs that timed out."""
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
        of_infos = info_fields(infos, self._info_shapes, spec)
        return fields | {FINAL: known} | {f"{FINAL}.{name}": field for name, field in of_infos.items()}

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls the vector env's method, which gives one result, or else the method of each sub-env."""
        with self._streams:
            if callable(function := getattr(self._vec, method, None)):
                return [function(*args, **kwargs)]
            if not hasattr(self._vec.unwrapped, "call"):
                raise ConfigError(f"{self._name} has no method {method!r}, and cannot call its sub-envs.")
            return list(self._vec.unwrapped.call(method, *args, **kwargs))

    def start_anew(self, seeds: list[int]) -> None:
        self._pending_reset = seeds

    def state_dict(self) -> dict[str, Any]:
        with self._streams:
            saves = saves_itself(self._saver) and self._pending_reset is None
            saved = (
                {"state": self._saver.state_dict(), "streams": self._streams.state_dict()} if saves else {}
            )
        return saved | {
            "steps": self._steps,
            "finished": self._finished,
            "successes": list(self._successes.open.items()),
            "sums": self._sums.state_dict(),
        }

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        self._steps = state["steps"]
        if "state" not in state:
            self._pending_reset = seeds
            return [
                not_restored(f"{type(self._saver).__name__} saves no state, and starts new episodes. {FIX}")
            ]
        self.reset(seeds)
        with self._streams:
            self._saver.load_state_dict(state["state"])
            self._streams.load_state_dict(state["streams"])
        self._finished = np.array(state["finished"])
        self._successes.open = dict(state["successes"])
        self._start_sums(state["sums"])
        return []

    def close(self) -> None:
        with self._streams, contextlib.suppress(Exception):  # A vector env that has failed may fail again.
            self._vec.close()


def _inner_layers(vec: Any) -> list[Any]:
    """The first sub-env's layers. If it is in another process, only refuses Gymnasium's normalisers."""
    if hasattr(vec, "envs"):
        return list(layers(vec.envs[0]))
    if isinstance(vec, _MADE_OF_SINGLE_ENVS) and any(vec.call("has_wrapper_attr", "update_running_mean")):
        what = "observation" if any(vec.call("has_wrapper_attr", "obs_rms")) else "reward"
        if any(vec.get_attr("update_running_mean")):
            raise ConfigError(statistics_message(f"Normalize{what.title()}", what))
    return []


def _inner_time_limit(vec: Any) -> int | None:
    """The first sub-env's time limit. In another process, only Gymnasium's `TimeLimit` can be found."""
    if hasattr(vec, "envs"):
        return time_limit(vec.envs[0])
    limited = isinstance(vec, _MADE_OF_SINGLE_ENVS) and all(
        vec.call("has_wrapper_attr", "_max_episode_steps")
    )
    return vec.get_attr("_max_episode_steps")[0] if limited else None
