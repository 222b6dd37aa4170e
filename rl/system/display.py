"""Rendering on a machine with no display."""

import ctypes.util
import os
import sys


def draw_offscreen() -> None:
    """Call this before any env's module is imported, since MuJoCo chooses its OpenGL library then."""
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # Under "dummy", highway-env draws nothing.
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        # MuJoCo's default, GLFW, would abort the process. Choosing a missing EGL would fail the import.
        os.environ.setdefault("MUJOCO_GL", "egl" if ctypes.util.find_library("EGL") else "disable")
