"""Saving an env in mid-episode, without pickling it."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from rl.core.errors import ConfigError
from rl.core.layout import Layout
from rl.envs.checks.api import as_array, one_flag
from rl.envs.wrapper_stack import (
    STATELESS,
    is_episodic,
    is_simulator,
    layers,
    saves_all_inside,
    time_limit,
)
from rl.envs.wrappers import frame_stack
from rl.state.introspection import saves_itself
from rl.state.random_streams import generator_state, set_generator_state
from rl.state.shared_variables import differences, shared_digests
from rl.state.stream_lock import StreamLock
from rl.state.trees import OpaqueError, Writer, digest
from rl.vec.isolated import Isolation
from rl.vec.snapshots.attributes import Attributes, scan
from rl.vec.snapshots.calls import FIX, Touched, copied, find_method, listed, not_restored
from rl.vec.snapshots.env_trees import EnvReader

_LONGEST_REPLAY = 100_000  # Steps. The record of an endless episode would otherwise grow for ever.
# Reading the attributes at every reset would slow short episodes, so one record may cover several.
_SPAN_STEPS, _SPAN_SECONDS = 500, 5.0

Snapshot = dict[str, Any] | None


class Restore:
    """A reset option: each env takes the snapshot filed under the seed that it is reset with."""

    def __init__(self, snapshots: dict[int, Snapshot]) -> None:
        self.snapshots = snapshots


@dataclass
class _Record:
    """The env's state just before a reset, and the later resets and method calls. Actions are kept apart."""

    seeded: bool = True  # Whether that reset had a seed.
    random: Any = None  # The state of `np_random`.
    attributes: list[Any] | None = None  # The changed attributes, as pairs of a path and a tree.
    streams: Any = None  # The state of the env's global random streams.
    events: list[tuple[int, str, Any]] = field(default_factory=list)  # (actions so far, method, arguments)
    steps: int = 0  # The next reset starts a new record after this many steps,
    until: float = 0.0  # or after this time.


class Restorable(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Saves and restores an env, through its `state_dict` and `load_state_dict` if it has them.

    For any other env, this wrapper records the state before a reset and the actions and calls that follow,
    and restores the env by replaying them. The replay counts as exact if the last step, the random streams
    and all attributes come out the same, and the env has no state that cannot be read.
    """

    def __init__(self, isolation: Isolation) -> None:
        super().__init__(isolation.env)
        self._isolation, self.quiet = isolation, isolation.quiet
        self._has_state_dict, self._episodic = _saves_itself(self.env), is_episodic(self.env)
        self._first_seed: int | None = None
        self._at_first: dict[str, str] = {}  # The attributes' digests after the first reset.
        self._seed: int | None = None
        self._record, self._touched = _Record(), Touched()
        self._actions: list[Any] | None = None
        self._called: set[str] = set()
        self._last: tuple[Any, ...] = ()
        self.next_reset: dict[str, Any] | None = None
        self.restored: tuple[bool, list[str]] = (False, [])  # Whether the episode goes on; why inexactly.
        isolation.run(self._adopt)

    def _adopt(self) -> None:
        self.env = self._isolation.env
        self._inner = self.env.unwrapped
        self._step = self.env.step if self.quiet else self._isolation.step
        self._attributes = None if self._has_state_dict or self._episodic else Attributes(self.env)

    @property
    def info_shapes(self) -> dict[str, tuple[int, ...]]:
        return self._isolation.info_shapes

    @info_shapes.setter
    def info_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._isolation.show_infos(shapes, self.summed_keys)

    @property
    def summed_keys(self) -> tuple[str, ...]:
        return self._isolation.summed_keys

    @summed_keys.setter
    def summed_keys(self, keys: tuple[str, ...]) -> None:
        self._isolation.show_infos(self.info_shapes, keys)

    def step(self, action: Any) -> Any:
        if self.next_reset is not None:  # The autoreset that was due when the env was saved.
            observation, info = self.reset(**self.next_reset)
            return observation, 0.0, False, False, info
        if (actions := self._actions) is not None:
            # Each step's action is a new array, to which no known env writes.
            actions.append(action.copy() if not self.quiet and type(action) is np.ndarray else action)
            if len(actions) > _LONGEST_REPLAY:
                self._actions = None
        self._last = last = self._step(action)
        return last

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is None and self.quiet:
            return self._reset(None, options)
        if seed is None:
            return self._isolation.run(self._reset, None, options)
        if options and "restore" in options:
            return self._isolation.run(self._restore, options["restore"].snapshots[seed], seed)
        return self._isolation.run(self._start, seed, options)

    def _start(self, seed: int, options: Any) -> Any:
        """A seeded reset. An env that has drifted since its first seed is rebuilt, so evaluations repeat."""
        first = self._first_seed is None
        if first:
            self._begin(seed)
        result = self._reset(seed, options)
        if seed == self._first_seed and not (self._episodic or self._called or self._waits):
            now = scan(self.env)
            if first:
                self._at_first = now.digests()
            elif not now.opaque and now.digests() != self._at_first:
                self._isolation.build_again(seed)
                self._adopt()
                result = self._reset(seed, options)
        return result

    def _begin(self, seed: int) -> None:
        self._first_seed = seed
        if self._isolation.needs_seed:
            self._isolation.build_again(seed)
            self._adopt()
            for _, name, arguments in self._record.events:
                self._call(name, *copied(arguments))
        self._shared = {} if self._has_state_dict or self._episodic else self._shared_digests()

    def _shared_digests(self) -> dict[str, str]:
        readable = (layer for layer in layers(self.env) if not is_simulator(layer))
        return shared_digests(readable, lambda: EnvReader(hash_large=False))

    @property
    def _waits(self) -> bool:
        """Whether the envs wait for one another, in which case all must be built and replayed in step."""
        return self._isolation.lock is not None and self._isolation.lock.waited

    def _reset(self, seed: int | None, options: Any) -> Any:
        record, actions = self._record, self._actions
        if seed is not None:
            self._seed = seed
            if self._isolation.has_streams:
                self._isolation.streams.seed(seed)
        if (
            seed is None
            and actions is not None
            and len(actions) < record.steps
            and time.monotonic() < record.until
            and not self._waits
        ):
            record.events.append((len(actions), "reset", None))
        elif not self._has_state_dict:
            self._record, self._actions = self._new_record(seed), []
        self.next_reset = None
        self._last = self.env.reset(seed=seed, options=options)
        return self._last

    def _new_record(self, seed: int | None) -> _Record:
        record = _Record() if seed is not None else _Record(False, self._random())
        if not self.quiet and self._isolation.has_streams:
            record.streams = self._isolation.streams.mark()
        if self._attributes is not None:
            now = scan(self.env, saving=True)
            record.attributes = self._attributes.changed(now)
            if not now.opaque:
                record.steps = min(_SPAN_STEPS + 20 * now.size, _LONGEST_REPLAY // 10)
                record.until = time.monotonic() + _SPAN_SECONDS
        return record

    def _random(self) -> Any:
        """None for an env that has never used its `np_random`."""
        inner = self._inner
        unused = type(inner).np_random is gymnasium.Env.np_random and inner._np_random is None
        return None if unused else generator_state(inner.np_random)

    def call_method(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Returns the method's result. An unknown name's error is returned, as the env has not failed."""
        try:
            find_method(self.env, name)
        except ConfigError as refusal:
            return refusal
        if self._actions is not None or not self._last:
            self._record.events.append((len(self._actions or ()), name, copied((arguments, keywords))))
        return copied(self._isolation.run(self._call, name, *copied((arguments, keywords))))

    def _call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._called.add(name)
        if any(map(saves_itself, layers(self.env))):
            with self._touched.watching(self.env):
                return find_method(self.env, name)(*arguments, **keywords)
        self._attributes = self._attributes or Attributes(self.env)
        return find_method(self.env, name)(*arguments, **keywords)

    def take_snapshot(self) -> Snapshot:
        return self._isolation.run(self._snapshot)

    def _snapshot(self) -> Snapshot:
        if not self._last or self.next_reset or (self._actions is None and not self._has_state_dict):
            return None
        ended = len(self._last) == 5 and any(one_flag("a flag", flag) for flag in self._last[2:4])
        streams = self._isolation.streams if self._isolation.has_streams else None
        snapshot = {
            "seed": self._seed,
            "first_seed": self._first_seed,
            "random": self._random(),
            "finished": ended or self.next_reset is not None,
            "called": sorted(self._called),
            "touched": self._touched.state_dict(self.env),
        }
        if self._has_state_dict:
            state = self.env.get_wrapper_attr("state_dict")()
            clocks = [limit._elapsed_steps for limit in self._time_limits()]
            return snapshot | {"state": state, "clocks": clocks, "streams": streams and streams.state_dict()}
        record, unknown, events = self._record, [], []
        for place, name, arguments in record.events:
            try:
                events.append((place, name, tree := EnvReader()(arguments)))
                Writer()(tree)
            except OpaqueError as error:
                unknown.append(f"{name} was called with {error}, which cannot be saved. Pass plain data")
        if self._attributes is not None:
            now = scan(self.env)
            snapshot["digests"], unknown = now.digests(), unknown + self._unknown(now.opaque)
        marked = record.streams
        return snapshot | {
            "seeded": record.seeded,
            "random_at_reset": record.random,
            "actions": np.array(self._actions),
            "observation": self._fingerprint(),
            "attributes": record.attributes,
            "events": events,
            "streams": streams.state_dict(marked) if streams and type(marked) is tuple else marked,
            "streams_after": streams and digest(EnvReader()(streams.state_dict())),
            "unknown": unknown,
        }

    def _unknown(self, opaque: list[str]) -> list[str]:
        """The reasons why even a replay that comes out the same would not prove that the env is restored."""
        found = [f"{listed(opaque)}, whose state cannot be read. {FIX}"] if opaque else []
        if not self._episodic and (shared := differences(self._shared, self._shared_digests())):
            found.append(f"{listed(shared)} changed, outside the env's own attributes. {FIX}")
        simulators = [type(layer).__name__ for layer in layers(self.env) if is_simulator(layer)]
        if simulators and self._called:
            found.append(f"calling {listed(sorted(self._called))} may have changed {simulators[-1]}. {FIX}")
        return found

    def _restore(self, snapshot: Snapshot, spare_seed: int) -> Any:
        goes_on, causes = False, [f"their episodes were too long to play again, or had just been lost. {FIX}"]
        if self._first_seed is None:
            self._begin(snapshot["first_seed"] if snapshot else spare_seed)
        if snapshot is not None:
            try:
                goes_on, causes = self._load(snapshot) if "state" in snapshot else self._replay(snapshot)
            except Exception as error:  # A replay that went astray may break the env's rules.
                causes = snapshot.get("unknown") or [f"{self._name} raised {error!r:.200}. {FIX}"]
        reasons = list(map(not_restored, causes))
        if snapshot is None or not goes_on:
            self._reset(spare_seed, None)
            self.next_reset = {"seed": spare_seed}
        else:
            reasons += self._touched.restore(self.env, snapshot["touched"])
            self._called.update(snapshot["called"])
            self.next_reset = {} if snapshot["finished"] else None
        self.restored = goes_on, reasons
        return self._last[0], {}

    @property
    def _name(self) -> str:
        return type(list(layers(self.env))[-1]).__name__

    def _set_random(self, state: Any, streams: Any) -> None:
        if state is not None:
            set_generator_state(self._inner.np_random, state)
        if streams is not None and self._isolation.has_streams:
            self._isolation.streams.load_state_dict(streams)

    def _load(self, snapshot: dict[str, Any]) -> tuple[bool, list[str]]:
        self._reset(snapshot["seed"], None)
        self.env.get_wrapper_attr("load_state_dict")(snapshot["state"])
        self._set_random(snapshot["random"], snapshot["streams"])
        for limit, clock in zip(self._time_limits(), snapshot["clocks"], strict=True):
            limit._elapsed_steps = clock
        if (
            snapshot["streams"] is None
            and self._isolation.has_streams
            and self._isolation.streams.state_dict()
        ):
            return True, ["the checkpoint lacks the global random streams"]
        return True, []

    def _replay(self, snapshot: dict[str, Any]) -> tuple[bool, list[str]]:
        seeded = snapshot["seeded"]
        self._rewind(snapshot, seeded)
        events = [(place, name, Writer()(tree)) for place, name, tree in snapshot["events"]]
        actions, waiting = list(np.array(snapshot["actions"])), events[::-1]
        for place in range(len(actions) + 1):
            while waiting and waiting[-1][0] == place:
                _, name, arguments = waiting.pop()
                if name == "reset":
                    self._last = self.env.reset()
                else:
                    self._call(name, *copied(arguments))
            if place < len(actions):
                self._last = self.env.step(copied(actions[place]) if actions[place].ndim else actions[place])
        attributes, streams = snapshot["attributes"], snapshot["streams"]
        self._record = _Record(seeded, snapshot["random_at_reset"], attributes, streams, events)
        self._actions = actions
        return self._verdict(snapshot)

    def _rewind(self, snapshot: dict[str, Any], seeded: bool) -> None:
        """Brings the env to the moment just after the reset with which the record began."""
        fields = dict(snapshot["attributes"] or ())
        if "digests" in snapshot:
            self._attributes = self._attributes or Attributes(self.env)
        if not seeded:
            # An env may set itself up in its first reset. Run one, and then put the attributes back.
            fields = scan(self.env, saving=True).fields() | fields if "digests" in snapshot else {}
            self._reset(snapshot["seed"], None)
        if self._attributes is not None:
            self._attributes.load(fields)
        if seeded:
            self._reset(snapshot["seed"], None)
        else:
            self._set_random(snapshot["random_at_reset"], snapshot["streams"])
            self._last = self.env.reset()

    def _verdict(self, snapshot: dict[str, Any]) -> tuple[bool, list[str]]:
        """After a replay: whether the episode can go on, and the reasons why it would not be exact."""
        same = self._fingerprint() == snapshot["observation"]
        same &= self._random() is None or repr(self._random()) == repr(snapshot["random"])
        if snapshot["streams_after"] and self._isolation.has_streams:
            same &= digest(EnvReader()(self._isolation.streams.state_dict())) == snapshot["streams_after"]
        causes = list(snapshot["unknown"])
        if "digests" in snapshot:
            now = scan(self.env)
            if lost := differences(snapshot["digests"], now.digests()):
                causes = causes or [f"{listed(lost)} came out otherwise when played again. {FIX}"]
            elif now.opaque:
                causes = causes or self._unknown(now.opaque)
        elif not self._episodic:
            if opaque := scan(self.env, hash_large=False).opaque:
                causes = self._unknown(opaque)
            elif snapshot["random_at_reset"] is not None:
                causes = [f"the checkpoint lacks {self._name}'s attributes"]
        if not same and not causes:
            causes = [f"{self._name} played its episode otherwise the second time. {FIX}"]
        return same, causes

    def _fingerprint(self) -> str:
        parts = [*Layout(self.observation_space).split(self._last[0]), *self._last[1:-1]]
        return hashlib.sha256(b"".join(as_array(part).tobytes() for part in parts)).hexdigest()

    def _time_limits(self) -> list[wrappers.TimeLimit[Any, Any]]:
        return [layer for layer in layers(self.env) if isinstance(layer, wrappers.TimeLimit)]


def _saves_itself(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether the outermost layer that may hold state has a `state_dict` that covers all inner layers."""
    return saves_all_inside(next(layer for layer in layers(env) if type(layer) not in STATELESS))


def restorable(make: Callable[[], Any], lock: StreamLock | None = None) -> Any:
    """Builds an env and wraps it for training. A non-env is returned as it is, for the caller to refuse."""
    isolation = Isolation(make, lock)
    env = isolation.env
    if not isinstance(env, gymnasium.Env):
        return env
    wrapped = Restorable(isolation)
    wrapped.metadata = env.metadata | {"frame_stack": frame_stack(env), "time_limit": time_limit(env)}
    return wrapped
