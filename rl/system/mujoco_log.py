"""MuJoCo prints its warnings, and would also append them to MUJOCO_LOG.TXT in the working folder."""

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from rl.system.imports import AroundImport


@cache
def no_log_file() -> None:
    """For this process, whether it has imported MuJoCo or does so later."""
    if sys.modules.get("mujoco") is None:
        sys.meta_path.insert(0, AroundImport("mujoco", _console_only))
    else:
        _console_only(lambda: None)


def _console_only(load: Callable[[], None]) -> None:
    load()
    mujoco = sys.modules["mujoco"]
    if not hasattr(mujoco, "MjLogConfig"):  # Older versions write no file while there is a handler.
        mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or _print)
    elif (config := mujoco.MjLogConfig.get()).logfile == "MUJOCO_LOG.TXT":  # Another is the user's choice.
        config.logto_file = False
        config.set()


def _print(warning: str) -> None:
    print(f"WARNING: {warning}", file=sys.stderr)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda text: _print(text.decode(errors="replace")))


@cache
def no_log_file_from(package: str) -> None:
    """For a package whose extension modules each hold a MuJoCo of their own, as EnvPool's do."""
    if "mujoco" not in package:
        return
    importlib.import_module(package)
    for name, module in list(sys.modules.items()):
        if (
            name.startswith(package.rpartition(".")[0])
            and Path(getattr(module, "__file__", "") or "").suffix == ".so"
        ):
            with contextlib.suppress(ValueError):  # It has none.
                handler = ctypes.c_void_p.in_dll(ctypes.CDLL(module.__file__), "mju_user_warning")
                handler.value = ctypes.cast(_HANDLER, ctypes.c_void_p).value
