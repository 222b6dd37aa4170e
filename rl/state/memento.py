from rl.state.rollback import Rollback as Memento
from rl.state.rollback import undone

__all__ = ["Memento", "undone"]
