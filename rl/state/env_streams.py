"""A private copy of the global random streams for each env.

Many envs draw from `np.random`, `random` or torch. With a copy each, their episodes depend only on their
seeds, and not on the other envs in the process.
"""

import random
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np

from rl.core.seeding import Role
from rl.state import random_streams
from rl.state.random_streams import global_streams_kept, read, read_again, write
from rl.system.imports import AroundImport

Mark = tuple[tuple[Any, ...], list[Any] | None]  # Torch's states are None until the env draws from torch.

_without_torch: "Streams | None" = None  # The streams last entered before torch was imported.


class Streams:
    """`enter` copies these streams into the global ones, and `leave` copies them back.

    A `with` block does both, and then restores the earlier global streams. Call `seed`, `mark`, `state_dict`
    and `load_state_dict` only between `enter` and `leave`.
    """

    def __init__(self) -> None:
        """Seeding waits for the first `enter`, because another thread may be using the global streams."""
        self._kept = global_streams_kept()
        self._state: tuple[Any, ...] = ()

    def seed(self, seed: int, building: bool = False) -> None:
        """`building` is for an env's constructor, which must not get the same draws as its episodes."""
        sequence = np.random.SeedSequence(seed, spawn_key=(int(Role.GLOBAL_STREAMS), int(building)))
        python, numpy, self._torch_seed = sequence.generate_state(3).tolist()
        random_streams.seed_python_and_numpy(python, numpy)
        self._state = self._seeded = read()
        self._loaded: list[np.ndarray] | None = None
        self._seed_torch()

    def _seed_torch(self) -> None:
        global _without_torch
        self._generators = generators = random_streams.torch_generators()
        self._torch = self._torch_seeded = [g.manual_seed(self._torch_seed).get_state() for g in generators]
        # Reading torch's whole state is slow, so `leave` does that only once its first bytes have changed.
        self._head = random_streams.torch_head() if len(generators) == 1 else None
        self._entered_head = bytes(self._head or b"")
        if not generators:
            _without_torch = self
        elif self._loaded is not None:
            for generator, state in zip(generators, self._loaded, strict=False):
                generator.set_state(sys.modules["torch"].tensor(state, device="cpu"))
            self._loaded = self._head = None

    def enter(self) -> None:
        global _without_torch
        if not self._state:
            _watch_for_torch()
            self.seed(0, building=True)
        write(self._state)
        if self._head is not None:
            self._generators[0].set_state(self._torch[0])
            self._entered_head = self._head.tobytes()
        elif self._generators:
            for generator, state in zip(self._generators, self._torch, strict=True):
                generator.set_state(state)
        elif "torch" in sys.modules:
            self._seed_torch()
        else:
            _without_torch = self

    def leave(self) -> None:
        self._state = read_again(self._state)
        if self._generators and (self._head is None or not self._entered_head.startswith(self._head)):
            self._torch, self._head = [generator.get_state() for generator in self._generators], None

    def __enter__(self) -> Self:
        self._kept.__enter__()
        self.enter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()
        self._kept.__exit__()

    def used(self) -> bool:
        """Whether the env had drawn from a stream, or reseeded one, by the last `leave`."""
        return bool(self._state) and (self._state != self._seeded or self._used_torch(self._torch))

    def _used_torch(self, states: list[Any]) -> bool:
        seeded = self._torch_seeded
        return states is not seeded and not all(a.equal(b) for a, b in zip(states, seeded, strict=True))

    def mark(self) -> Mark:
        """The present state, which `state_dict` can later write out."""
        self.leave()
        return self._state, self._loaded or (self._torch if self._used_torch(self._torch) else None)

    def state_dict(self, mark: Mark | None = None) -> dict[str, Any]:
        """The streams that have changed since they were seeded. Usually there are none."""
        state, torch = mark or self.mark()
        saved: dict[str, Any] = {"torch": [np.array(np.asarray(each)) for each in torch]} if torch else {}
        if state != self._seeded:
            now = read()
            seeded, marked = _portable(self._seeded), _portable(state)
            write(now)
            saved |= {
                name: (np.array(words, np.uint32), *rest)
                for name, (words, *rest) in marked.items()
                if marked[name] != seeded[name]
            }
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """First call `seed` with the seed that the saved streams had."""
        write(self._seeded)
        if "python" in saved:
            words, version, reserve = saved["python"]
            random.setstate((version, tuple(words.tolist()), reserve))
        if "numpy" in saved:
            random_streams.NUMPY.set_state(("MT19937", *saved["numpy"]))
        self._loaded = saved.get("torch")
        self._seed_torch()


def _portable(state: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    """A result of `read` in a form that another process can load. Overwrites the global streams."""
    write(state)
    version, words, reserve = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    key, position = list(numpy["state"].get("key", ())), numpy["state"].get("pos", 0)
    return {"python": (words, version, reserve), "numpy": (key, position, numpy["has_gauss"], numpy["gauss"])}


@cache
def _watch_for_torch() -> None:
    """If an env imports torch later, seeds torch's stream before the env can draw from it."""

    def seed_torch(load: Callable[[], None]) -> None:
        before = read()  # The import may draw, and only a process's first env runs it.
        load()
        write(before)
        if _without_torch is not None:
            _without_torch._seed_torch()

    if "torch" not in sys.modules:
        sys.meta_path.insert(0, AroundImport("torch", seed_torch))
