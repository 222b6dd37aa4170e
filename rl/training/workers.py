"""Rollout workers: a `Collector` in each of several processes, read in a fixed order."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np
import torch

from rl.compile.accelerator import Accelerator
from rl.core.agent import Policy
from rl.core.envs import InfoKeys, TensorEnvs, info_shapes
from rl.core.errors import ManyfoldError
from rl.core.outcomes import summed
from rl.core.rows import Tensors
from rl.core.seeding import Role, derived_seed
from rl.core.settings import Settings
from rl.core.spec import EnvSpec
from rl.state.attributes import Changes, apply
from rl.state.probes import Observations, Probe, misfit
from rl.state.random_streams import global_streams, restore_global_streams, seed_global_streams
from rl.state.replicas import differences, replica, structure, unlike
from rl.system import ranks
from rl.system.process import end_children
from rl.system.remote import Remote, answers
from rl.system.shared import Shapes, SharedMemory
from rl.system.signals import STARTING_SECONDS
from rl.training.collector import Collector, Round, with_infos

_CPU = torch.device("cpu")
_HEARTBEAT: Shapes = {"beats": ((1,), np.dtype(np.int64))}
_CHECK_STEPS = 2048  # A sub-env's steps between two comparisons of the workers' policies with the learner's.


class Workers:
    """Worker i fills the i-th group of the rows' envs. Weights and rows travel through shared memory.

    With `policy_lag` 1 the next round is collected while the learner learns from this one, so it uses
    weights that are exactly one round old. With 0, collecting and learning alternate.
    """

    def __init__(
        self,
        make_envs: Callable[[torch.device], TensorEnvs],
        device: torch.device,
        settings: Settings,
    ) -> None:
        self._device, self._lag, self._timeout = device, settings.policy_lag, settings.worker_timeout
        count = settings.num_workers
        self._weight_memory = SharedMemory()
        self._memories = [(SharedMemory(), SharedMemory()) for _ in range(count)]
        self._heartbeats = [beats.arrays(_HEARTBEAT)["beats"] for _, beats in self._memories]
        self._workers: list[Remote] = []
        self._rows: list[Tensors] = []
        self.policy_changes: Callable[[], Changes] = dict
        self._collecting = False
        self._ready: Round | None = None
        try:
            for index, (rows, beats) in enumerate(self._memories):
                memories = self._weight_memory, rows, beats
                make = partial(_Worker, make_envs, settings.seed, ranks.rank() * count + index, *memories)
                self._workers.append(Remote(f"Worker {index}", make, memories))
            spec: EnvSpec = self._all("spec", [()] * count, starting=True)[0]
        except BaseException:
            self.close()
            raise
        self.spec = dataclasses.replace(spec, num_envs=spec.num_envs * count)

    def _all(self, method: str, arguments: list[tuple[Any, ...]], starting: bool = False) -> list[Any]:
        for worker, args in zip(self._workers, arguments, strict=True):
            worker.ask(method, *args)
        return self._answers(starting)

    def _answers(self, starting: bool) -> list[Any]:
        # Starting imports torch, builds simulators and may compile, all without a heartbeat.
        timeout = self._timeout and (max(self._timeout, STARTING_SECONDS) if starting else self._timeout)
        return answers(self._workers, timeout, self._heartbeats)

    def start(
        self,
        policy: Policy,
        rollout_steps: int,
        wrap: Accelerator,
        state: dict[str, Any] | None,
        info_keys: InfoKeys = (),
        outcome_keys: Sequence[str] = (),
    ) -> list[str]:
        self._policy, self._rollout_steps = policy, rollout_steps
        self._as_copied = self._as_checked = structure(policy)
        self._observations, self._unchecked = Observations(), _CHECK_STEPS
        self._weights = _mapped(self._weight_memory, _shapes(policy.state_dict()))
        states = state["workers"] if state else [None] * len(self._workers)
        shapes = info_shapes(info_keys)
        if state and state["in_flight"] is not None:
            rows = with_infos(state["in_flight"], shapes)
            self._ready = Round(rows, *state["in_flight_notes"])
        self._compiles = wrap.compiles
        acting = replica(policy)
        on_cpu = Accelerator(wrap.compiles)
        arguments = [
            (acting, rollout_steps, on_cpu, each, list(shapes.items()), outcome_keys) for each in states
        ]
        reasons = self._all("start", arguments, starting=True)
        return list(dict.fromkeys(chain.from_iterable(reasons)))

    def collect(self) -> Round:
        started = perf_counter()
        if self._ready is None and not self._collecting:
            self._begin()
        rows, seconds, restarts, outcomes = self._finished()[:4]
        rows = {name: field.to(self._device) for name, field in rows.items()}
        self._observations.add(rows)
        if self._lag:
            self._begin()
        self._ready = None
        return Round(rows, {**seconds, "waiting": perf_counter() - started}, restarts, outcomes)

    def heartbeat(self) -> int:
        return sum(int(beats[0]) for beats in self._heartbeats)

    def _begin(self) -> None:
        """Publishes the weights, and asks every worker for a round."""
        weights, changes = self._policy.state_dict(), self.policy_changes()
        now = structure(self._policy)
        if now != self._as_checked and _shapes(weights) != _shapes(self._weights):
            raise unlike("The workers' policy has other tensors", differences(now, self._as_copied))
        for name, shared in self._weights.items():
            shared.copy_(weights.pop(name))
        self._unchecked += self._rollout_steps
        if self._observations and (now != self._as_checked or self._unchecked >= _CHECK_STEPS):
            self._as_checked, self._unchecked = now, 0
            self._compare(dict(weights), changes)
        for worker in self._workers:  # What is left of the weights is the modules' extra state.
            worker.ask("collect", dict(weights), changes)
        self._collecting = True

    def _compare(self, extra: dict[str, Any], changes: Changes) -> None:
        """Raises unless every worker's policy acts like the learner's."""
        probe = self._observations.probe(self._policy, noisy=True, with_infos=True)
        arguments = extra, changes, probe, self._device == _CPU
        for found, lost in self._all("misfit", [arguments] * len(self._workers)):
            if found:
                causes = differences(self._as_checked, self._as_copied)
                causes += [f"the attribute {name}, which cannot be copied" for name in lost]
                raise unlike(f"The workers' policy {found}", causes)

    def _finished(self) -> Round:
        """Waits for the round in flight."""
        if self._ready is None:
            results = self._answers(starting=self._compiles and not self._rows)
            self._collecting = False
            shapes, times, restarts, outcomes = zip(*results, strict=True)
            self._rows = self._rows or [_mapped(memory, shapes[0]) for memory, _ in self._memories]
            rows = {name: torch.cat([each[name] for each in self._rows], 1) for name in self._rows[0]}
            seconds = {name: sum(each[name] for each in times) / len(times) for name in times[0]}
            self._ready = Round(rows, seconds, sum(restarts), summed(outcomes))
        return self._ready

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if self._collecting:
            self._finished()
        results = self._all("call", [(method, args, kwargs)] * len(self._workers))
        for result in results:
            if isinstance(result, ManyfoldError):
                raise result
        return list(chain.from_iterable(results))

    def state_dict(self) -> dict[str, Any]:
        """A round in flight is finished first, and saved with the workers' state after it."""
        rows, *notes = self._finished() if self._collecting or self._ready else (None,)
        workers = self._all("state_dict", [()] * len(self._workers))
        return {"in_flight": rows, "in_flight_notes": notes, "workers": workers}

    def close(self) -> None:
        end_children([worker.process for worker in self._workers], grace=3.0)
        for memory in (self._weight_memory, *chain.from_iterable(self._memories)):
            memory.close()


class _Worker:
    def __init__(
        self,
        make_envs: Callable[[torch.device], TensorEnvs],
        seed: int,
        index: int,
        weights: SharedMemory,
        rows: SharedMemory,
        beats: SharedMemory,
    ) -> None:
        torch.set_num_threads(1)
        self._weight_memory, self._row_memory, self._index = weights, rows, index
        self._rows: Tensors = {}
        self._collector = Collector(make_envs(_CPU), _CPU, seed, index)
        self._collector.beats = beats.arrays(_HEARTBEAT)["beats"].data
        self.close = self._collector.close
        seed_global_streams(derived_seed(seed, Role.WORKER, index))  # The policy may draw from them.

    def state_dict(self) -> dict[str, Any]:
        self._wrap.check()
        return self._collector.state_dict() | {"streams": global_streams(), "compile": self._wrap.histories}

    def spec(self) -> EnvSpec:
        return self._collector.spec

    def start(
        self, policy: Policy, rollout_steps: int, wrap: Accelerator, state: Any, *keys: Any
    ) -> list[str]:
        self._policy, self._wrap, self._policy_weights = policy, wrap, policy.state_dict()
        self._weights = _mapped(self._weight_memory, _shapes(self._policy_weights))
        if state and state["streams"]:
            restore_global_streams(state["streams"])
            wrap.histories = state["compile"]
        if state and state["new_seed"] is not None:
            seed_global_streams(derived_seed(state["new_seed"], Role.WORKER, self._index))
        return self._collector.start(policy, rollout_steps, wrap, state, *keys)

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | ManyfoldError:
        """Returns an error and does not raise it, so that the learner reads every answer and can go on."""
        try:
            return self._collector.call(method, *args, **kwargs)
        except ManyfoldError as error:
            return error

    def _load(self, extra: dict[str, Any], changes: Changes) -> list[str]:
        """Returns the attributes that could not be set."""
        if extra:
            self._policy.load_state_dict(extra, strict=False)
        lost = apply(self._policy, changes)
        for name, shared in self._weights.items():
            self._policy_weights[name].copy_(shared)
        return lost

    def misfit(
        self, extra: dict[str, Any], changes: Changes, probe: Probe | None, same_arithmetic: bool
    ) -> tuple[str | None, list[str]]:
        lost = self._load(extra, changes)
        if probe:
            return misfit(self._policy, probe, same_arithmetic), lost
        return "is incomplete" if lost else None, lost

    def collect(self, extra: dict[str, Any], changes: Changes) -> tuple[Any, ...]:
        """Puts a round's rows in shared memory. Returns their shapes (only once) and its other fields."""
        self._load(extra, changes)
        rows, *notes = self._collector.collect()[:4]
        shapes = None
        if not self._rows:
            self._rows = _mapped(self._row_memory, shapes := _shapes(rows))
        for name, shared in self._rows.items():
            shared.copy_(rows[name])
        return shapes, *notes


def _shapes(tensors: Tensors) -> Shapes:
    arrays = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
    return {n: (tuple(t.shape), torch.empty(0, dtype=t.dtype).numpy().dtype) for n, t in arrays.items()}


def _mapped(memory: SharedMemory, shapes: Shapes) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in memory.arrays(shapes).items()}
