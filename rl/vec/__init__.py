"""Gymnasium vector envs: in this process, in threads or in child processes. Never imports torch."""

from rl.core.errors import SubEnvError
from rl.system.mujoco_log import no_log_file
from rl.vec.make import make_vec

__all__ = ["SubEnvError", "make_vec"]

no_log_file()  # On import, so that it comes before any env of a run, a check or a video.
