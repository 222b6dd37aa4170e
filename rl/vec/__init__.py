"""Gymnasium vector envs: in this process, in threads or in child processes. Never imports torch."""

from rl.core.errors import SubEnvError
from rl.vec.make import make_vec

__all__ = ["SubEnvError", "make_vec"]
