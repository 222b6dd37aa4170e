"""From a loss to a step: the gradient, its mean over the ranks, clipping, and any `torch.optim` class."""

import copy
import inspect
import itertools
import operator
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rl.accel.flat import FlatStep, Rule, rule_of
from rl.accel.members import learnable, members
from rl.compile.tracing import Untraceable, outside_the_trace, tracing
from rl.core import checks
from rl.core.changes import Key
from rl.core.checks import Positive, checked
from rl.core.errors import ConfigError
from rl.ops.schedules import Schedule
from rl.system import distributed

_KINDS = {
    "adam": (torch.optim.Adam, (0.9, 0.999)),
    "radam": (torch.optim.RAdam, (0.9, 0.999)),
    "rmsprop": (torch.optim.RMSprop, (0.0, 0.99)),
}


class Optimizer(nn.Module):
    """Adam, RAdam or RMSprop, unless the `optimizer` group chooses another class.

    Where a `FlatStep` computes the same as the `torch.optim` class, the faster `FlatStep` is used.
    """

    loss_total: Tensor  # The sum of all losses, which shows whether any was NaN or infinite.

    @checked
    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float,
        schedule: str = "constant",
        max_grad_norm: Positive | None = None,
        kind: str = "adam",
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__()
        self.learning_rate = Schedule("learning_rate", learning_rate, schedule)
        self._max_norm = max_grad_norm
        self._apart: str | None = None
        self._class: Any
        self._class, decays = _KINDS[checks.one_of("optimizer", kind, _KINDS)]
        self._keys: dict[str, Any] = {"eps": epsilon}
        self._rule: Rule | None = Rule(kind, epsilon, decays)
        self._trained = _unique(parameters)
        self._first = list(self._trained)
        self._parts: tuple[nn.Module, tuple[str, ...]] | None = None
        self._adopted: set[int] = set()
        self._stepper: Any = None
        self.register_buffer("loss_total", torch.zeros(()), persistent=False)
        self.register_state_dict_post_hook(_add_state)
        self.register_load_state_dict_pre_hook(_take_state)

    @classmethod
    def of(cls, agent: nn.Module, parts: tuple[str, ...], *settings: Any, **keys: Any) -> "Optimizer":
        """An optimiser of the agent's attributes named in `parts`, which are read once the agent is built.

        It also adopts the agent's parameters that no optimiser was given, such as a subclass's head.
        """
        optimizer = cls(_parameters(agent, parts), *settings, **keys)
        optimizer._parts = agent, parts
        return optimizer

    def choose(self, kind: type[torch.optim.Optimizer] | None, keys: dict[str, Any]) -> None:
        """Sets the class and its keys before the first step. Without a class, only the given keys change."""
        self._class, self._keys = (kind, keys) if kind else (self._class, self._keys | keys)
        self._rule, self._stepper = None, None

    def adjust(self, **keys: Any) -> None:
        """Changes the default `betas` or `eps` of Adam. Call this in the agent's constructor."""
        assert self._rule is not None
        self._keys |= keys
        self._rule = self._rule._replace(
            epsilon=self._keys["eps"], decays=keys.get("betas", self._rule.decays)
        )

    def clip_apart(self, part: str) -> None:
        """Clips the gradient of one of the `parts` given to `of` by its own norm, and the rest by theirs."""
        self._apart = part

    def unbind(self) -> None:
        """Makes the next `bind` collect the parameters again. Call this only before the first step."""
        self._stepper = None

    def given(self) -> list[nn.Parameter]:
        return _unique(_parameters(*self._parts)) if self._parts else self._trained

    def trained(self) -> list[nn.Parameter]:
        """The given parameters and the adopted ones."""
        self.bind()
        return self._trained

    def expect(self, module: nn.Module) -> None:
        """Keeps a module that it will adopt out of the list that a run prints at its start."""
        self._first += module.parameters()

    def newcomers(self) -> list[nn.Parameter]:
        """What it trains without having been built with it: adopted parameters, and those added to a part."""
        first = set(map(id, self._first))
        return [p for p in self.trained() if p.requires_grad and id(p) not in first]

    def forget(self, ids: Container[int]) -> None:
        """Gives the parameters with these ids the state of a new optimiser."""
        if not any(chosen := [id(parameter) in ids for parameter in self.trained()]):
            return
        if self._rule is not None:
            self._stepper.forget(chosen)
            return
        unused = self._built().state
        for parameter in itertools.compress(self._trained, chosen):
            self._stepper.state[parameter] = unused[parameter]

    def bind(self) -> None:
        """Collects the parameters and builds the step, unless that has been done."""
        if self._stepper is not None:
            return
        if self._parts:
            agent, now = self._parts[0], self.given()
            owned = {id(p) for optimizer in optimizers(agent) for p in given_parameters(optimizer)}
            spare = [parameter for parameter in learnable(agent).values() if id(parameter) not in owned]
            kept = set(map(id, now))
            self._trained = _unique([*(p for p in self._trained if id(p) in kept), *now, *spare])
            self._adopted = set(map(id, spare))
            if self._apart:
                apart = set(map(id, _parameters(agent, (self._apart,))))
                self._is_apart = [id(parameter) in apart for parameter in self._trained]
        if not self._trained:
            raise ConfigError("An optimiser has no parameters. Give the network some, or use another net.")
        alike = (
            len({(p.dtype, p.device) for p in self._trained}) == 1 and self._trained[0].is_floating_point()
        )
        if self._rule is None or not alike:  # Building any `torch.optim` class costs a second of imports.
            self._stepper = self._built()
            self._rule = rule_of(self._stepper) if alike else None
        if self._rule is not None:
            self._stepper = FlatStep(self._rule, self._trained)

    def _built(self) -> torch.optim.Optimizer:
        name = self._class.__name__
        closure = inspect.signature(self._class.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise ConfigError(f"optimizer {name} needs to evaluate a loss several times. Choose another.")
        rate = self.learning_rate.start or 1.0  # Each step sets the real one.
        try:
            built = self._class(self._trained, lr=rate, **self._keys)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"optimizer {name} cannot be built: {error}. Change its keys.") from None
        self._rate_factors = [float(group["lr"]) / rate for group in built.param_groups]
        return built

    def minimize(self, loss: Tensor, claimed: set[int] | None = None) -> Tensor:
        """Take one step, on the mean gradient of all ranks. Returns its norm before clipping.

        Two steps of one update pass the same set as `claimed`. An adopted parameter then follows only
        the first loss that reaches it, so an actor's loss cannot train a part of the critic.
        """
        if self._stepper is None:
            outside_the_trace(self.bind)
        if loss.numel() != 1:
            raise ConfigError(f"A loss must be one number, not of shape {tuple(loss.shape)}. Take its mean.")
        self.loss_total.add_(loss.detach().squeeze())
        parts = self._gradients(loss, claimed)
        pieces = (torch.zeros_like(p) if g is None else g for p, g in zip(self._trained, parts, strict=True))
        gradient = distributed.all_reduce_mean(torch.cat([piece.flatten() for piece in pieces]))
        norm: Tensor = torch.linalg.vector_norm(gradient)
        if self._max_norm is not None:
            for piece, its_norm in self._norms_apart(gradient) if self._apart else [(gradient, norm)]:
                piece.div_(its_norm.div(self._max_norm).clamp_min_(1.0))
        reached = [part is not None for part in parts]
        if self._rule is None:
            self._torch_step(gradient, reached)
        else:
            self._stepper.step(gradient, reached, self.learning_rate.value)
        return norm

    def _norms_apart(self, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each parameter's piece of the gradient, with the norm of its side."""
        pieces = list(zip(gradient.split([p.numel() for p in self._trained]), self._is_apart, strict=True))
        norms = {
            side: torch.linalg.vector_norm(torch.cat([piece for piece, its in pieces if its == side]))
            for side in dict.fromkeys(self._is_apart)
        }
        return [(piece, norms[side]) for piece, side in pieces]

    def _gradients(self, loss: Tensor, claimed: set[int] | None) -> list[Tensor | None]:
        """None for a parameter that is frozen, claimed, or not reached by the loss."""
        free = [p for p in self._trained if p.requires_grad and not (claimed and id(p) in claimed)]
        found = torch.autograd.grad(loss, free, allow_unused=True) if free else ()
        by_id = {
            id(p): g.to_dense() if g.is_sparse else g
            for p, g in zip(free, found, strict=True)
            if g is not None
        }
        if claimed is not None:
            claimed |= self._adopted.intersection(by_id)
        return [by_id.get(id(parameter)) for parameter in self._trained]

    def _torch_step(self, gradient: Tensor, reached: list[bool]) -> None:
        if tracing.get():
            raise Untraceable(f"{self._class.__name__}, with these keys, takes its steps in Python")
        pieces = gradient.split([parameter.numel() for parameter in self._trained])
        for parameter, piece, has_one in zip(self._trained, pieces, reached, strict=True):
            parameter.grad = piece.view_as(parameter).to(parameter.dtype) if has_one else None
        for group, factor in zip(self._stepper.param_groups, self._rate_factors, strict=True):
            group["lr"] = factor * self.learning_rate.value.item()
        self._stepper.step()
        self._stepper.zero_grad()


def optimizer_keys(*optimizers: Any) -> dict[str, Key]:
    """The changeable keys that set all of these optimisers. Empty if any is a plain `torch.optim` one."""
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        return {}
    clipping = Key([(each, "_max_norm") for each in optimizers], checks.optional_positive)
    return Schedule.keys_of(*(each.learning_rate for each in optimizers)) | {"max_grad_norm": clipping}


def _add_state(optimizer: Optimizer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    optimizer.bind()
    state.update({prefix + name: value for name, value in optimizer._stepper.state_dict().items()})


def _take_state(optimizer: Optimizer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    optimizer.bind()
    keys = [key for key in state if key.startswith(prefix) and key != f"{prefix}learning_rate.value"]
    if saved := {key.removeprefix(prefix): state.pop(key) for key in keys}:
        optimizer._stepper.load_state_dict(copy.deepcopy(saved))


def _unique(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return list({id(parameter): parameter for parameter in parameters}.values())


def _parameters(agent: nn.Module, parts: tuple[str, ...]) -> Iterator[nn.Parameter]:
    for part in (operator.attrgetter(name)(agent) for name in parts):
        yield from part.parameters() if isinstance(part, nn.Module) else [part]


def optimizers(agent: nn.Module) -> list[Optimizer | torch.optim.Optimizer]:
    return list(members(agent, (Optimizer, torch.optim.Optimizer)).values())


def given_parameters(optimizer: Optimizer | torch.optim.Optimizer) -> list[nn.Parameter]:
    """The parameters that an optimiser was handed, without any that it has adopted."""
    if isinstance(optimizer, Optimizer):
        return optimizer.given()
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
