"""Drawing with no display."""

import ctypes.util
import os
import sys


def draw_offscreen() -> None:
    """Call it before any env's module is imported, since MuJoCo chooses its OpenGL library then."""
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # Under "dummy", highway-env draws nothing.
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        # Its first choice, GLFW, would abort the process, and EGL would fail at the import if it is absent.
        os.environ.setdefault("MUJOCO_GL", "egl" if ctypes.util.find_library("EGL") else "disable")
