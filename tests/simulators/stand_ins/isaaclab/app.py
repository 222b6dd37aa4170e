import atexit
import contextlib
import os
import signal
import sys

launches = []


@contextlib.contextmanager
def launch_simulation(cfg, launcher_args=None):
    """As Isaac Sim does, it takes over Ctrl-C, picks the device, and ends the process when it closes."""
    cfg.sim.device = (launcher_args or {}).get("device", "cuda:0")
    launches.append(cfg)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "pytest" not in sys.modules:
        atexit.register(_close)
    yield
    raise AssertionError("Closing Isaac Sim would have ended the process here.")


def _close():
    sys.stdout.flush()
    os._exit(int(getattr(sys, "last_exc", None) is not None))
