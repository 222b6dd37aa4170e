"""A Gymnasium vector env as training sees it: tensors on the run's device."""

import contextlib
import logging
from collections.abc import Iterator
from functools import cache, partial
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.core import checks
from rl.core.agent import Accelerate
from rl.core.envs import InfoShapes
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, refuse_non_finite
from rl.core.spaces import MASK
from rl.core.spec import EnvSpec
from rl.envs.calls import not_restored
from rl.envs.global_streams import Kept
from rl.envs.snapshots import Restore, restorable
from rl.envs.streams import Streams
from rl.envs.teams import FLAGS
from rl.envs.turns import Turns
from rl.system.shared import packed_arrays, packed_size
from rl.vec.block import Factory
from rl.vec.info_fields import info_fields
from rl.vec.make import make_vec

log = logging.getLogger(__name__)

_RACE = (
    "the envs of vec=thread use the global random streams of NumPy, Python or torch at the same time. "
    "Draw from self.np_random, or use vec=subproc"
)


class HostEnvs:
    """`vec=sync`, `thread` and `subproc`. The other arguments are `make_vec`'s."""

    def __init__(
        self,
        env: Factory,
        device: torch.device,
        backend: str,
        num_envs: int,
        num_processes: int | None = None,
        timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        self._turns = Turns() if backend == "thread" else None
        self._kept, self._shared, self._raced = Kept(), Streams(), False
        with self._apart():
            self._vec = vec = make_vec(
                [partial(restorable, env, self._turns)] * checks.whole("num_envs", num_envs),
                backend=backend,
                num_processes=num_processes,
                timeout=timeout,
                max_restarts=max_restarts,
            )
        self._harmless = backend == "subproc" or all(vec.get_attr("quiet"))  # To this process's streams.
        self._info_shapes: InfoShapes = {}
        seen: Any = vec.single_observation_space
        if team := vec.metadata.get("team"):
            self.spec = EnvSpec.of_team(team, vec.num_envs, seen.spaces.get("state"))
        else:
            stack = vec.metadata["frame_stack"]
            self.spec = EnvSpec(seen, vec.single_action_space, vec.num_envs, frame_stack=stack)
        self._upload = None if device.type == "cpu" else _Upload(device)
        self._finished = np.zeros(vec.num_envs, np.bool_)
        self._dtypes = list(self.spec.observation_dtypes.items())
        self._steps = 0

    @property
    def restarts(self) -> int:
        return self._vec.restarts

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Around whatever runs the envs' code, which must leave our global random streams as they are."""
        with self._kept if self._turns is None else self._shared:
            yield
        if self._turns is not None and not self._raced and self._turns.raced(self._shared):
            self._raced = True
            log.warning("This run cannot be repeated: %s.", _RACE)

    def show_infos(self, shapes: InfoShapes) -> None:
        self._info_shapes = shapes
        self._vec.set_attr("info_shapes", shapes)

    def reset(self, seeds: list[int]) -> Tensors:
        with self._apart():
            observations, infos = self._vec.reset(seed=seeds)
        if MASK in infos and self.spec.mask_field is None:
            _note_unused_mask()
        self._finished, self._steps = np.zeros_like(self._finished), 0
        no = self._finished
        return self._tensors(observations, np.zeros(len(no)), no, no, ~no, infos)

    def step(self, env_actions: Tensor) -> Tensors:
        actions = (env_actions if self._upload is None else env_actions.cpu()).numpy()
        actions = actions if self.spec.team else actions[:, 0]
        if self._harmless:
            step = self._vec.step(actions)
        else:
            with self._kept if self._turns is None else self._apart():
                step = self._vec.step(actions)
        observations, rewards, terminated, truncated, infos = step
        first, self._finished = self._finished, terminated | truncated
        if "env_restarted" in infos:
            # The step never happened, so no transition may lead to this row.
            lost = infos["_env_restarted"]
            first, truncated = first | lost, truncated & ~lost
            for name in (*FLAGS, "rewards") if self.spec.team else ():
                observations[name][lost] = 0
        self._steps += 1
        return self._tensors(observations, rewards, terminated, truncated, first, infos)

    def _tensors(
        self, observations: Any, rewards: np.ndarray, terminated: Any, truncated: Any, first: Any, infos: Any
    ) -> Tensors:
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
        for array in arrays.values():  # Checked at once, before an action made from it can upset the env.
            if array.dtype.kind == "f" and not isfinite(np.vdot(array, array)):
                refuse_non_finite({n: torch.from_numpy(a[None]) for n, a in arrays.items()}, self._steps)
        if self._info_shapes:
            arrays |= info_fields(infos, self._info_shapes, self.spec)
        if self._upload is not None:
            return self._upload(arrays)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _team_arrays(self, step: dict[str, Any], first: np.ndarray) -> dict[str, np.ndarray]:
        """From the observation of a `TeamEnv`."""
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
        """Each step was checked as it came."""

    def accelerate(self, wrap: Accelerate) -> None:
        """There is no tensor code here to compile."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        with self._apart():
            results = list(self._vec.call("call_method", method, args, kwargs))
        for result in results:
            if isinstance(result, ConfigError):
                raise result
        return results

    def state_dict(self) -> dict[str, Any]:
        with self._apart():
            snapshots = list(self._vec.call("take_snapshot"))
        return {"steps": self._steps, "snapshots": snapshots, "raced": self._raced}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        snapshots = state["snapshots"]
        restore = Restore(dict(zip(seeds, snapshots, strict=True)))
        with self._apart():
            self._vec.reset(seed=seeds, options={"restore": restore})
        goes_on, reasons = zip(*self._vec.get_attr("restored"), strict=True)
        self._finished = np.array([not on or s["finished"] for on, s in zip(goes_on, snapshots, strict=True)])
        self._steps = state["steps"]
        if state.get("raced") or self._raced:
            return [not_restored(_RACE)]
        return list(dict.fromkeys(reason for own in reasons for reason in own))

    def close(self) -> None:
        with self._kept:
            self._vec.close()


@cache
def _note_unused_mask() -> None:
    log.warning(
        "The env gives info[%r], which is not used. With env=gym, env.action_mask=true uses it.", MASK
    )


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
