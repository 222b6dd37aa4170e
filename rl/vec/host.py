"""`vec=sync`, `thread` and `subproc`: Gymnasium envs on the CPU, stepped by `make_vec`'s backends."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.compile.tracing import Entry, Untraceable
from rl.core import checks
from rl.core.envs import InfoShapes
from rl.core.errors import ConfigError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.envs.teams import FLAGS
from rl.state.env_streams import Streams
from rl.state.random_streams import global_streams_kept
from rl.state.stream_lock import StreamLock
from rl.vec.backends.block import Factory
from rl.vec.make import make_vec
from rl.vec.native_loop import Copy, NativeLoop
from rl.vec.snapshots.calls import not_restored
from rl.vec.snapshots.env import Restore, restorable
from rl.vec.tensors import VectorTensors
from rl.vec.tensors.checks import WATCHED_STEPS

log = logging.getLogger(__name__)

_RACE = (
    "the envs of vec=thread use the global random streams of NumPy, Python or torch at the same time. "
    "Draw from self.np_random, or use vec=subproc"
)


class HostEnvs(VectorTensors):
    """The arguments after `device` are those of `make_vec`."""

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
        self._stream_lock = StreamLock() if backend == "thread" else None
        self._kept, self._shared, self._raced = global_streams_kept(), Streams(), False
        with self._separate_streams():
            self._vec = vec = make_vec(
                [partial(restorable, env, self._stream_lock)] * checks.whole("num_envs", num_envs),
                backend=backend,
                num_processes=num_processes,
                timeout=timeout,
                max_restarts=max_restarts,
            )
        vec.raises_original_types = False  # An env's OSError must not look like one that the run raised.
        # Envs in other processes, and known envs, cannot disturb this process's random streams or variables.
        self.runs_users_code = backend != "subproc" and not all(vec.get_attr("quiet"))
        seen: Any = vec.single_observation_space
        if team := vec.metadata.get("team"):
            spec = EnvSpec.of_team(team, vec.num_envs, seen.spaces.get("state"))
            spec = dataclasses.replace(spec, derived_state="state" not in seen.spaces)
        else:
            actions = vec.metadata.get("nested_actions", vec.single_action_space)
            spec = EnvSpec(seen, actions, vec.num_envs, frame_stack=vec.metadata["frame_stack"])
        super().__init__(spec, device)
        self.time_limit, self._own = vec.metadata["time_limit"], vec.own_step()
        self._first, self.views = np.zeros(vec.num_envs, np.bool_), {}
        if (own := self._own).observations is not None and not team:
            views = {"rewards": own.rewards, "terminated": own.terminated, "truncated": own.truncated}
            views |= {"first": self._first, self._dtypes[0][0]: own.observations}
            self.views = {name: view[:, None] for name, view in views.items()}
            self._norms = [_norm_of(view) for view in views.values() if view.dtype.kind == "f"]
            self._flags = own.terminated.data, own.truncated.data, self._first.data
            self._native_flags = self._first, np.zeros_like(self._first)

    @property
    def restarts(self) -> int:
        return self._vec.restarts

    @contextlib.contextmanager
    def _separate_streams(self) -> Iterator[None]:
        """Keeps the envs' code from changing the run's global random streams."""
        with self._kept if self._stream_lock is None else self._shared:
            yield
        if self._stream_lock is not None and not self._raced and self._stream_lock.raced(self._shared):
            self._raced = True
            log.warning("This run cannot be repeated: %s.", _RACE)

    def show_infos(self, shapes: InfoShapes) -> None:
        super().show_infos(shapes)
        self._vec.set_attr("info_shapes", shapes)

    def _start_sums(self, saved: Any = None) -> None:
        super()._start_sums(saved)
        if self.spec.team and self._sums.keys:
            self._vec.set_attr("summed_keys", [self._sums.keys] * self.spec.num_envs)

    def reset(self, seeds: list[int]) -> Tensors:
        with self._separate_streams():
            observations, infos = self._vec.reset(seed=seeds)
        self._steps = 0
        return self._tensors(self._first_arrays(observations, infos))

    def step(self, env_actions: Tensor) -> Tensors:
        return self._tensors(
            self.step_arrays((env_actions if self._upload is None else env_actions.cpu()).numpy())
        )

    def step_arrays(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        return self._copied(self._stepped(actions))

    def step_views(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """Like `step_arrays`, for a caller that copies and casts the fields before the next step.

        A step with no infos then needs neither copies nor new arrays, and is `views` itself.
        """
        infos = self._stepped(actions)
        keeps_notes = self._infos or self.outcomes or self._successes.open or self._sums.keys
        if infos or keeps_notes or self._info_shapes or not self.views or self._steps < WATCHED_STEPS:
            return self._copied(infos)
        for norm in self._norms:
            if not norm() < 1e38:  # A value may be NaN, or too large for float32.
                return self._copied(infos)
        if 1 in b"".join((*self._flags, self._finished.tobytes())):
            self._first[...], self._finished = self._finished, self._own.terminated | self._own.truncated
        self._steps += 1
        return self.views

    def native_loop(
        self, act: Entry, before: list[Copy], after: list[Copy], actions: Any, origins: list[np.ndarray]
    ) -> NativeLoop:
        """A loop for `roll`, whose `act` leaves the envs' actions in `actions`. See `NativeLoop`."""
        if (own := self._own).actions is None or own.actions.dtype != actions.dtype:
            raise Untraceable("its actions must be converted")
        return NativeLoop(act, before, [*after, (own.actions, actions)], origins, own, *self._native_flags)

    def roll(
        self, loop: NativeLoop, origins: list[np.ndarray], start: int, end: int, beats: Any
    ) -> tuple[dict[str, np.ndarray], int, float]:
        """After a step that was `views`: `step_views` at each further time, for as long as it gives `views`.

        Returns the last step, the time after it, and the seconds of acting.
        """
        _, finished = self._native_flags
        finished[...] = self._finished
        usual, infos, acting = loop.run(origins, start, end, beats)
        self._steps, self._finished = self._steps + usual, finished.copy()
        return (
            (self.views, end, acting) if infos is None else (self._copied(infos), start + usual + 1, acting)
        )

    def _stepped(self, actions: np.ndarray) -> dict[str, Any]:
        """Steps the envs, and returns the infos."""
        actions = actions if self.spec.team else actions[:, 0]
        if not self.runs_users_code:
            self._vec.step_async(actions)
            return self._own.wait()
        with self._kept if self._stream_lock is None else self._separate_streams():
            self._vec.step_async(actions)
            return self._own.wait()

    def _copied(self, infos: dict[str, Any]) -> dict[str, np.ndarray]:
        observations, rewards, terminated, truncated = self._own.copies()
        first, self._finished = self._finished, terminated | truncated
        if "env_restarted" in infos:
            # The step never happened, so no transition may lead to this row.
            lost = infos["_env_restarted"]
            first, truncated = first | lost, truncated & ~lost
            for name in (*FLAGS, "rewards") if self.spec.team else ():
                observations[name][lost] = 0
        self._steps += 1
        if infos or self._infos or self.outcomes:
            self._note_outcomes(infos, terminated | truncated)
        return self._arrays(observations, rewards, terminated, truncated, first, infos)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        with self._separate_streams():
            results = list(self._vec.call("call_method", method, args, kwargs))
        for result in results:
            if isinstance(result, ConfigError):
                raise result
        return results

    def start_anew(self, seeds: list[int]) -> None:
        self._vec.set_attr("next_reset", [{"seed": seed} for seed in seeds])
        self._finished = np.ones_like(self._finished)

    def state_dict(self) -> dict[str, Any]:
        with self._separate_streams():
            snapshots = list(self._vec.call("take_snapshot"))
        running = {"successes": list(self._successes.open.items()), "sums": self._sums.state_dict()}
        return {"steps": self._steps, "snapshots": snapshots, "raced": self._raced, **running}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        snapshots = state["snapshots"]
        restore = Restore(dict(zip(seeds, snapshots, strict=True)))
        with self._separate_streams():
            self._vec.reset(seed=seeds, options={"restore": restore})
        goes_on, reasons = zip(*self._vec.get_attr("restored"), strict=True)
        self._finished = np.array([not on or s["finished"] for on, s in zip(goes_on, snapshots, strict=True)])
        self._steps, self._successes.open = state["steps"], dict(state["successes"])
        self._start_sums(state["sums"])
        if state["raced"] or self._raced:
            return [not_restored(_RACE)]
        return list(dict.fromkeys(reason for of_env in reasons for reason in of_env))

    def close(self) -> None:
        with self._kept:
            self._vec.close()


def _norm_of(array: np.ndarray) -> Callable[[], float]:
    """A function for the array's present norm. For a few numbers, Python is faster than NumPy."""
    if array.size <= 32 and array.dtype in (np.float32, np.float64):
        values = array.reshape(-1).data
        return lambda: math.hypot(*values)
    return lambda: math.sqrt(np.vdot(array, array))
