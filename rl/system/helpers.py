from rl.system.remote import Remote as Helper
from rl.system.remote import answers

__all__ = ["Helper", "answers"]
