"""Training and evaluation mode. An agent rests in evaluation mode, and leaves it only to learn."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from rl.system.authorship import is_shipped

log = logging.getLogger(__name__)

_KEPT = "_kept_in_evaluation_mode"  # An attribute of the agent, so that checkpoints hold this list of paths.
_Call = tuple[nn.Module, str, bool]  # A module, "train" or "eval", and the mode asked for.


class TrainingMode:
    """A context in which the agent is in training mode. Building it puts the agent in evaluation mode.

    A submodule that the constructor left in evaluation mode under a training parent stays in evaluation mode.
    `Module.train` would take a tenth of a small update's time, so only the flags that can matter are set.
    """

    def __init__(self, agent: nn.Module) -> None:
        self._agent = agent
        self._parts: dict[nn.Module, str] = {}  # The modules whose mode can matter, with their paths.
        self._first: list[str] = []
        self._find(agent, "", deliberate=False)
        self._overridden = any(type(module).train is not nn.Module.train for module in self._parts)
        self._paths = ""
        self._keep(" ".join(self._first))
        agent.eval()

    def _find(self, module: nn.Module, path: str, deliberate: bool) -> bool:
        if getattr(module, "is_target", False):
            return False
        if deliberate and not module.training and module is not getattr(self._agent, "policy", None):
            self._first.append(path)
        children = module.named_children()
        inner = [self._find(child, f"{path}.{name}".lstrip("."), module.training) for name, child in children]
        modeless = type(module) in (nn.ModuleList, nn.ParameterList) or is_shipped(type(module).__module__)
        modeless &= not getattr(module, "has_modes", False)
        if matters := any(inner) or not modeless:
            self._parts.setdefault(module, path)
        return matters

    def _keep(self, paths: str) -> None:
        for path in set(paths.split()) - set(self._paths.split()):
            log.info("The agent's %s was put in evaluation mode, and stays so while it learns.", path)
        self._paths, self._kept = paths, [self._agent.get_submodule(path) for path in paths.split()]
        resting = {inner for module in self._kept for inner in module.modules()}
        self._flagged = [module for module in self._parts if module not in resting]

    @contextlib.contextmanager
    def heeding_calls(self) -> Iterator[None]:
        """Wraps a callback, so that its `eval()` or `train()` on a submodule sets the mode for later rounds.

        The calls are recorded, since flags would show nothing: the agent is in evaluation mode already.
        """
        calls: list[_Call] = []
        methods = [
            (part, name) for part in self._parts for name in ("train", "eval") if name not in vars(part)
        ]
        for module, name in methods:
            vars(module)[name] = partial(_recorded, calls, module, name)
        try:
            yield
        finally:
            for module, name in methods:
                del vars(module)[name]
            if calls:
                self._heed(calls)

    def _heed(self, calls: list[_Call]) -> None:
        wanted: list[tuple[str, bool]] = []
        restored: list[str] = []
        for module, method, training in calls:
            path = self._parts[module]
            earlier = [place for place, (other, _) in enumerate(wanted) if other == path]
            # `was = net.training; net.eval(); ...; net.train(was)` asks for no lasting change.
            may_restore = method == "train" and not training
            if may_restore and earlier:
                del wanted[earlier[-1]]
                restored.append(path)
            elif not (may_restore and any(_is_within(path, parent) for parent in restored)):
                wanted.append((path, training))
        kept = vars(self._agent).get(_KEPT, self._paths).split()
        for path, training in wanted:
            if path not in ("", "policy"):
                kept = [each for each in kept if not _is_within(each, path)] + ([] if training else [path])
        vars(self._agent)[_KEPT] = " ".join(kept)
        self._agent.eval()

    def _set(self, training: bool) -> None:
        if (paths := vars(self._agent).get(_KEPT, self._paths)) != self._paths:
            self._keep(paths)
        if self._overridden:
            self._agent.train(training)
            for module in self._kept:
                module.eval()
        else:
            for module in self._flagged:
                vars(module)["training"] = training

    def __enter__(self) -> None:
        self._set(True)

    def __exit__(self, *exception: object) -> None:
        self._set(False)


def _recorded(calls: list[_Call], module: nn.Module, method: str, *args: Any, **kwargs: Any) -> nn.Module:
    """Calls `train` or `eval`, and records this call without the inner calls that it makes."""
    count = len(calls)
    getattr(type(module), method)(module, *args, **kwargs)
    training = method == "train" and (args[0] if args else kwargs.get("mode", True))
    calls[count:] = [(module, method, training)]
    return module


def _is_within(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


class evaluation_mode:  # In lower case, like torch.no_grad.
    """A context for a pass that must neither drop units nor move a network's running statistics."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __enter__(self) -> None:
        self._training = _in_training(self._module)
        for module in self._training:
            object.__setattr__(module, "training", False)

    def __exit__(self, *exception: object) -> None:
        for module in self._training:
            object.__setattr__(module, "training", True)


def _in_training(module: nn.Module) -> list[nn.Module]:
    if not module.training:
        return []
    return [module, *(inner for child in module.children() for inner in _in_training(child))]
