"""Training and evaluation mode. An agent rests in evaluation mode, and leaves it only to learn."""

from torch import nn

# What these compute is the same in both modes, so their flags need not be kept.
_MODELESS = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Conv2d, nn.GRUCell, nn.LayerNorm, nn.ReLU, nn.Tanh, nn.ELU, nn.SiLU, nn.GELU),
}


def is_shipped(kind: type) -> bool:
    return kind.__module__.startswith("rl.")


class TrainingMode:
    """A context in which the agent is in training mode. Building it puts the agent in evaluation mode.

    `Module.train` would take a tenth of a small update's time, so it sets only the flags that can matter.
    """

    def __init__(self, agent: nn.Module) -> None:
        self._agent = agent.eval()
        self._flagged: list[nn.Module] = []
        self._flag(agent)
        self._overridden = any(type(module).train is not nn.Module.train for module in self._flagged)

    def _flag(self, module: nn.Module) -> bool:
        if getattr(module, "is_target", False):
            return False
        inner = [self._flag(child) for child in module.children()]
        if matters := any(inner) or not (type(module) in _MODELESS or is_shipped(type(module))):
            self._flagged.append(module)
        return matters

    def _set(self, training: bool) -> None:
        if self._overridden:
            self._agent.train(training)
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
