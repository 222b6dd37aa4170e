"""A Gymnasium vector env's steps as training sees them: tensors on the run's device."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import numpy as np
import torch

from rl.core.agent import Accelerate
from rl.core.envs import InfoShapes
from rl.core.errors import warn_once
from rl.core.outcomes import Outcome
from rl.core.rows import Tensors, refuse_non_finite
from rl.core.spaces import MASK
from rl.core.spec import EnvSpec
from rl.envs.teams import FLAGS, OUTCOMES, SUMS
from rl.system.shared import packed_arrays, packed_size
from rl.vec.tensors.checks import WATCHED_STEPS, Precision
from rl.vec.tensors.from_infos import Successes, info_fields, outcomes
from rl.vec.tensors.sums import InfoSums


class VectorTensors:
    """The base of `HostEnvs`, `EnvPoolEnvs` and `ExternalEnvs`: turns their steps into checked tensors."""

    def __init__(self, spec: EnvSpec, device: torch.device) -> None:
        self.spec = spec
        self.outcomes: dict[int, Outcome] = {}
        self.outcome_keys: Sequence[str] = ()
        self.time_limit: int | None = None
        self._successes, self._sums = Successes(), InfoSums((), spec.num_envs)
        self._info_shapes: InfoShapes = {}
        self._infos: dict[str, Any] = {}  # The last step's infos.
        self._upload = None if device.type == "cpu" else _Upload(device)
        self._finished = np.zeros(spec.num_envs, np.bool_)
        self._dtypes = list(spec.observation_dtypes.items())
        dtypes = spec.observation_dtypes | (spec.state_dtypes if spec.team else {})
        self._floats = ["rewards", *(name for name, dtype in dtypes.items() if dtype.kind == "f")]
        self._steps = 0
        self._precision = Precision(spec)

    def show_infos(self, shapes: InfoShapes) -> None:
        self._info_shapes = shapes

    def _first_arrays(self, observations: Any, infos: Any) -> dict[str, np.ndarray]:
        # Only a warning: in Gymnasium's API every action of the space is legal, and Taxi is scored unmasked.
        if MASK in infos and self.spec.mask_field is None:
            warn_once(
                f"The env gives info[{MASK!r}], which is not used. "
                "With env=gym, env.action_mask=true uses it."
            )
        self._finished, self.outcomes = np.zeros_like(self._finished), {}
        self._start_sums()
        no = self._finished
        return self._arrays(observations, np.zeros(len(no)), no, no, ~no, infos)

    def _start_sums(self, saved: Any = None) -> None:
        self._sums = InfoSums(self.outcome_keys, self.spec.num_envs, saved)

    def _note_outcomes(self, infos: Any, ended: np.ndarray) -> None:
        if self._sums.keys and self.spec.team:
            self._sums.add_shares(infos.get(SUMS, {}))
        elif self._sums.keys:
            self._sums.add(infos)
        self._infos = infos.get(OUTCOMES, {}) if self.spec.team else infos
        self.outcomes = outcomes(self._infos, ended, self.outcome_keys)

    def outcomes_so_far(self, chosen: np.ndarray) -> dict[int, Outcome]:
        found = self._successes.add_to(outcomes(self._infos, chosen, self.outcome_keys), chosen)
        return self._sums.add_to(found, chosen)

    def _arrays(
        self, observations: Any, rewards: np.ndarray, terminated: Any, truncated: Any, first: Any, infos: Any
    ) -> dict[str, np.ndarray]:
        """A step's fields, [env, agent, ...]."""
        if self._infos or self._successes.open:
            self._successes.step(self._infos, first, terminated, truncated, self.outcomes)
        if self._sums.keys:
            self._sums.end_step(first, terminated | truncated, self.outcomes)
        if self._steps < WATCHED_STEPS:
            self._precision.watch(observations)
        if self.spec.team:
            arrays = self._team_arrays(observations, first)
        else:
            arrays = {
                "rewards": rewards.astype(np.float32)[:, None],
                "terminated": terminated[:, None],
                "truncated": truncated[:, None],
                "first": first[:, None],
            }
            parts = self.spec.layout.split(observations) if self.spec.layout.nested else (observations,)
            for (name, dtype), part in zip(self._dtypes, parts, strict=True):
                arrays[name] = part.astype(dtype, copy=False)[:, None]
        for name in self._floats:  # Checked at every step, before a NaN action can upset the env.
            if not isfinite(np.vdot(array := arrays[name], array)):
                refuse_non_finite({n: torch.from_numpy(a[None]) for n, a in arrays.items()}, self._steps)
        if self._info_shapes:
            arrays |= info_fields(infos, self._info_shapes, self.spec)
        return arrays

    def _tensors(self, arrays: dict[str, np.ndarray]) -> Tensors:
        if self._upload is not None:
            return self._upload(arrays)
        return dict(zip(arrays, map(torch.from_numpy, arrays.values()), strict=True))

    def _team_arrays(self, step: dict[str, Any], first: np.ndarray) -> dict[str, np.ndarray]:
        """Unpacks the observation of a `TeamEnv` into a step's fields."""
        spec = self.spec
        arrays = {name: step[name].astype(np.bool_) for name in FLAGS}
        arrays |= {"rewards": step["rewards"], "first": first[:, None].repeat(spec.num_agents, 1)}
        states = [part[:, None] for part in spec.state_layout.split(step.get("state", step["agents"]))]
        dtypes = spec.observation_dtypes | spec.state_dtypes
        parts = spec.layout.split(step["agents"]) + states
        return arrays | {
            n: part.astype(t, copy=False) for (n, t), part in zip(dtypes.items(), parts, strict=True)
        }

    def check(self, rows: Tensors) -> None:
        """Only precision is left to check. NaN and infinity were refused at each step."""
        self._precision.check()

    def accelerate(self, wrap: Accelerate) -> None:
        """There is no tensor code here to compile."""


class _Upload:
    """Packs a step's arrays into one pinned buffer and sends it to the device in one copy.

    The buffer is free again by the next step, since fetching that step's actions waits for the copy.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._staged: dict[str, np.ndarray] = {}

    def __call__(self, arrays: dict[str, np.ndarray]) -> Tensors:
        if not self._staged:
            shapes = {name: (array.shape, array.dtype) for name, array in arrays.items()}
            pinned = self._device.type == "cuda"
            self._host = torch.zeros(packed_size(shapes), dtype=torch.uint8, pin_memory=pinned)
            self._staged = packed_arrays(shapes, self._host.numpy())
            self._places = {
                name: (array.ctypes.data - self._host.data_ptr(), torch.from_numpy(array))
                for name, array in self._staged.items()
            }
        for name, array in arrays.items():
            self._staged[name][...] = array
        sent = self._host.to(self._device, non_blocking=True, copy=True)
        return {
            name: sent[start : start + like.nbytes].view(like.dtype).view(like.shape)
            for name, (start, like) in self._places.items()
        }
