"""ViZDoom, whose game process and files never outlast the env."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

from rl.core import checks
from rl.core.errors import ArgumentError, needs_extra
from rl.envs.gym import make_gym
from rl.system.process import kill_when_closed
from rl.system.signals import STOP_SIGNALS

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
with needs_extra("env=vizdoom", "vizdoom"):
    import vizdoom.gymnasium_wrapper

_STARTING = threading.Lock()  # Starting a game changes the whole process's working directory.
_WORD_BITS = 256


class Doom(gymnasium.Wrapper[Any, Any, Any, Any]):
    """conf/env/vizdoom.yaml explains the arguments."""

    def __init__(
        self,
        id: str = "VizdoomBasic-v1",
        frame_skip: int = 4,
        gray: bool = True,
        downscale: int = 2,
        kwargs: Mapping[str, Any] | None = None,
        notifications: bool = True,
    ) -> None:
        known = [name for name in gymnasium.registry if name.startswith("Vizdoom")]
        if id not in known:
            listed = [name for name in known if "MultiBinary" not in name and "-S" not in name]
            raise ArgumentError(
                f"id cannot be {id!r}. Choose from: {', '.join(listed)}, or one of their variants."
            )
        self._scale = checks.whole("downscale", downscale)
        options = {
            "frame_skip": checks.whole("frame_skip", frame_skip),
            "screen_resolution": vizdoom.ScreenResolution.RES_160X120,
            "screen_format": getattr(vizdoom.ScreenFormat, "GRAY8" if checks.flag("gray", gray) else "RGB24"),
        }
        super().__init__(make_gym(id, options | dict(kwargs or {})))
        parts: Any = self.env.observation_space
        self._images = [key for key, part in parts.items() if len(part.shape or ()) == 3]
        texts = [key for key, part in parts.items() if isinstance(part, spaces.Text)]
        self._texts = texts if checks.flag("notifications", notifications) else []
        self.observation_space = spaces.Dict(
            {key: part for key, part in parts.items() if isinstance(part, spaces.Box)}
            | {key: spaces.Box(0, 255, self._shrunk(parts[key].low).shape, np.uint8) for key in self._images}
            | {key: spaces.MultiBinary(_WORD_BITS) for key in self._texts}
        )
        self._lifeline = contextlib.ExitStack()
        with _STARTING, _signals_shielded():
            self._start()

    def _start(self) -> None:
        """Starts the game, and at once deletes its working directory and its shared memory's names."""
        game, parent = self.env.get_wrapper_attr("game"), psutil.Process()
        before = set(parent.children())
        reader, writer = os.pipe()
        self._lifeline.callback(os.close, writer)
        os.set_inheritable(reader, True)
        try:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                game.set_doom_config_path(os.devnull)
                game.init()
            for process in set(parent.children()) - before if sys.platform == "linux" else ():
                if "+viz_instance_id" in (words := process.cmdline()):
                    kill_when_closed(reader, process.pid)
                    instance = words[words.index("+viz_instance_id") + 1]
                    for path in Path("/dev/shm").glob(f"ViZDoom*{instance}"):
                        path.unlink()
        finally:
            os.close(reader)

    def _shrunk(self, image: np.ndarray) -> np.ndarray:
        height, width, scale = *(size // self._scale for size in image.shape[:2]), self._scale
        blocks = (image[i::scale, j::scale][:height, :width] for i in range(scale) for j in range(scale))
        return np.asarray(sum(blocks, np.uint32(0)) // scale**2, np.uint8)

    def _seen(self, observation: dict[str, Any]) -> dict[str, Any]:
        keys: Any = self.observation_space
        self._last = {
            k: self._shrunk(observation[k]) if k in self._images else observation[k] for k in keys.spaces
        } | {key: _bag_of_words(observation[key]) for key in self._texts}
        return self._last

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._seen(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # At its time limit the game sets both flags and shows nothing, so the previous observation is
        # repeated.
        seen = self._last if truncated else self._seen(observation)
        return seen, reward, terminated and not truncated, truncated, info

    def close(self) -> None:
        with self._lifeline:
            self.env.close()


def _bag_of_words(text: str) -> np.ndarray:
    """Each word sets the bit that it hashes to."""
    bits = np.zeros(_WORD_BITS, np.int8)
    bits[[zlib.crc32(word.encode()) % _WORD_BITS for word in re.findall(r"\w+", text.lower())]] = 1
    return bits


@contextlib.contextmanager
def _signals_shielded() -> Iterator[None]:
    """Blocks stop signals, which would kill the game, and restores the handlers that ViZDoom replaces."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if sys.platform != "win32" else None
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
        if blocked is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
