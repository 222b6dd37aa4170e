"""A sub-env's faults, as errors that a program written for Gymnasium's vector envs can catch."""

import contextlib
import multiprocessing
import sys
from operator import attrgetter
from typing import Any

from rl.core.errors import SubEnvError


def hung(index: int, method: str, seconds: float) -> SubEnvError:
    cause = f"hung: it timed out in {method} after {seconds:g} s. If it is only slow, raise the timeout."
    return SubEnvError(index, cause).of_kind(multiprocessing.TimeoutError)


def timeout_for(method: str, timeout: float | None) -> float | None:
    """A method's timeout. Building loads libraries and simulators, so it gets far longer than a step."""
    return max(10 * timeout, 30.0) if timeout is not None and method == "build" else timeout


def as_raised(fault: SubEnvError) -> SubEnvError:
    """The same fault, as an instance of both its class and the class that the sub-env raised.

    If this process has not imported the sub-env's class, the nearest imported base class is used.
    """
    fault_type = type(fault)
    for module, name in fault.kinds:
        with contextlib.suppress(KeyError, AttributeError, TypeError):
            if isinstance(fault, kind := attrgetter(name)(sys.modules[module])):
                break
            plain = {"__module__": fault_type.__module__, "__reduce__": lambda _: fault.__reduce__()}
            both: Any = type(fault_type.__name__, (fault_type, kind), plain)
            error = kind.__new__(both)
            vars(error).update((vars(fault.__cause__) if fault.__cause__ else {}) | vars(fault))
            error.args = fault.args
            return error
    return fault
