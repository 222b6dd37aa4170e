from rl.system.tracebacks import forget_locals

__all__ = ["forget_locals"]
