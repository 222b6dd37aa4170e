"""MuJoCo prints its warnings, and would also append them to MUJOCO_LOG.TXT in the working folder."""

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Callable
from functools import cache

from rl.system.imports import AroundImport


@cache
def no_log_file() -> None:
    """Turns the log file off in this process, whether MuJoCo is already imported or is imported later."""
    if sys.modules.get("mujoco") is None:
        sys.meta_path.insert(0, AroundImport("mujoco", _console_only))
    else:
        _console_only(lambda: None)


def _console_only(load: Callable[[], None]) -> None:
    load()
    mujoco = sys.modules["mujoco"]
    if not hasattr(mujoco, "MjLogConfig"):  # Older versions write no file while there is a handler.
        mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or _print)
    elif (config := mujoco.MjLogConfig.get()).logfile == "MUJOCO_LOG.TXT":  # Else the user chose a file.
        config.logto_file = False
        config.set()


def _print(warning: str) -> None:
    print(f"WARNING: {warning}", file=sys.stderr)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda text: _print(text.decode(errors="replace")))


@cache
def no_log_file_in_envpool(family: str) -> None:
    """Each of EnvPool's MuJoCo extensions holds a copy of the library, with a separate warning handler."""
    if not family.startswith("mujoco."):
        return
    importlib.import_module(f"envpool.{family}")
    for name, module in list(sys.modules.items()):
        if name.startswith("envpool.mujoco.") and (file := module.__file__ or "").endswith(".so"):
            with contextlib.suppress(ValueError):  # The extension does not export the handler.
                handler = ctypes.c_void_p.in_dll(ctypes.CDLL(file), "mju_user_warning")
                handler.value = ctypes.cast(_HANDLER, ctypes.c_void_p).value
