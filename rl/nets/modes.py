"""Training and evaluation mode. An agent rests in evaluation mode, and leaves it only to learn."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial

from torch import nn

from rl.nets.layers import batch_norms as batch_norms
from rl.system import authorship

log = logging.getLogger(__name__)

_KEPT = "_kept_in_evaluation_mode"  # The agent's attribute that lists such parts, so that checkpoints do too.


class TrainingMode:
    """A context in which the agent is in training mode. Building it puts the agent in evaluation mode.

    A part that is in evaluation mode by then, while its parent is not, stays so. `Module.train` would take a
    tenth of a small update's time, so it sets only the flags that can matter.
    """

    def __init__(self, agent: nn.Module) -> None:
        self._agent = agent
        self._parts: dict[nn.Module, str] = {}  # Those whose mode can matter, with their paths.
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
        modeless = type(module) in (nn.ModuleList, nn.ParameterList) or authorship.is_shipped(
            type(module).__module__
        )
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
        """Around a callback: a part's `eval()` or `train()` then decides its mode in the rounds that follow.

        The agent rests in evaluation mode, so only the call itself shows what is wanted.
        """
        calls: list[tuple[nn.Module, bool]] = []
        parts = [module for module in self._parts if "train" not in vars(module)]
        for module in parts:
            vars(module)["train"] = partial(_noted_train, calls, module)
        try:
            yield
        finally:
            for module in parts:
                del vars(module)["train"]
            if calls:
                self._heed(calls)

    def _heed(self, calls: list[tuple[nn.Module, bool]]) -> None:
        kept, whole = vars(self._agent).get(_KEPT, self._paths).split(), ("", "policy")
        for module, training in calls:
            if (path := self._parts[module]) not in whole:
                kept = [each for each in kept if not f"{each}.".startswith(f"{path}.")] + [path] * (
                    not training
                )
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


def _noted_train(calls: list[tuple[nn.Module, bool]], module: nn.Module, mode: bool = True) -> nn.Module:
    count = len(calls)
    type(module).train(module, mode)
    calls[count:] = [(module, mode)]  # In place of its children's.
    return module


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


def is_shipped(kind: type) -> bool:
    return authorship.is_shipped(kind.__module__)
