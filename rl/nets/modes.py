"""Training and evaluation mode. An agent rests in evaluation mode, and leaves it only to learn."""

import logging

from torch import nn

log = logging.getLogger(__name__)


def is_shipped(kind: type) -> bool:
    return kind.__module__.startswith("rl.")


class TrainingMode:
    """A context in which the agent is in training mode. Building it puts the agent in evaluation mode.

    A part that is in evaluation mode by then, while its parent is not, stays so. `Module.train` would take a
    tenth of a small update's time, so it sets only the flags that can matter.
    """

    def __init__(self, agent: nn.Module) -> None:
        self._agent = agent
        self._flagged: list[nn.Module] = []
        self._kept: list[nn.Module] = []
        self._flag(agent, "", deliberate=False)
        self._overridden = any(type(module).train is not nn.Module.train for module in self._flagged)
        agent.eval()

    def _flag(self, module: nn.Module, path: str, deliberate: bool) -> bool:
        if getattr(module, "is_target", False):
            return False
        if deliberate and not module.training and module is not getattr(self._agent, "policy", None):
            log.info("The agent's %s was put in evaluation mode, and stays so while it learns.", path)
            self._kept.append(module)
            return False
        children = module.named_children()
        inner = [self._flag(child, f"{path}.{name}".lstrip("."), module.training) for name, child in children]
        modeless = type(module) in (nn.ModuleList, nn.ParameterList) or is_shipped(type(module))
        modeless &= not getattr(module, "has_modes", False)
        if matters := any(inner) or not modeless:
            self._flagged.append(module)
        return matters

    def _set(self, training: bool) -> None:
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


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The layers that keep statistics of their batches."""
    return [inner for inner in module.modules() if getattr(inner, "running_mean", None) is not None]
