"""The steps of Adam, AdamW, RAdam, RMSprop and SGD on one flat vector.

`torch.optim` spends most of a small network's update in Python, and its steps cannot be traced.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl.compile.tracing import outside_the_trace


class Rule(NamedTuple):
    kind: str  # adam, radam, rmsprop or sgd.
    epsilon: float = 1e-8
    decays: tuple[float, float] = (0.9, 0.999)  # Of the gradient's first and second moments.
    weight_decay: float = 0.0
    decoupled: bool = False


def rule_of(optimizer: torch.optim.Optimizer) -> Rule | None:
    """The rule that equals this optimiser; None if it has a class or a setting that no rule has."""
    keys, kind = dict(optimizer.defaults), type(optimizer)
    decay = keys.pop("weight_decay", 0.0)
    if kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam):
        name = "radam" if kind is torch.optim.RAdam else "adam"
        rule = Rule(name, keys.pop("eps"), keys.pop("betas"), decay, keys.pop("decoupled_weight_decay"))
    elif kind is torch.optim.RMSprop:
        rule = Rule("rmsprop", keys.pop("eps"), (0.0, keys.pop("alpha")), decay)
    elif kind is torch.optim.SGD:
        rule = Rule("sgd", 0.0, (keys.pop("momentum"), 0.0), decay)
    else:
        return None
    return None if any(value for key, value in keys.items() if key not in ("lr", "foreach")) else rule


class FlatStep:
    """Makes the parameters views of one vector, and steps that vector.

    A parameter stops being a view if a second optimiser takes it or its `.data` is assigned. Such a parameter
    is copied in and out at every step.
    """

    def __init__(self, rule: Rule, parameters: list[nn.Parameter]) -> None:
        self._rule, self._trained = rule, parameters
        self._sizes = [parameter.numel() for parameter in parameters]
        self._vector = torch.cat([parameter.detach().flatten() for parameter in parameters])
        self._views = [v.view_as(p) for v, p in zip(self._vector.split(self._sizes), parameters, strict=True)]
        for parameter, view in zip(parameters, self._views, strict=True):
            parameter.data = view
        self._addresses = list(map(Tensor.data_ptr, parameters))
        self._decays = self._vector.new_tensor([*rule.decays, *[1.0] * (rule.kind == "radam")])
        self.counts = torch.zeros_like(self._decays)  # Decayed step counts. See `_count_apart`.
        self.means, self.squares = torch.zeros_like(self._vector), torch.zeros_like(self._vector)

    def _count_apart(self) -> None:
        """Gives each parameter its own row of `counts`, for steps that do not reach all parameters."""
        self.counts = self.counts.expand(len(self._sizes), -1).clone()
        places = torch.arange(len(self._sizes), device=self.counts.device)
        self._owners = torch.cat(
            [place.expand(size) for place, size in zip(places, self._sizes, strict=True)]
        )
        self._switches = self._vector.new_tensor([0, 1]).unbind()

    def step(self, gradient: Tensor, reached: list[bool], rate: Tensor) -> None:
        """A parameter that the loss has not `reached` keeps its value and state, as in `torch.optim`."""
        if self.counts.ndim == 1 and not all(reached):
            outside_the_trace(self._count_apart)
        strays = []
        if list(map(Tensor.data_ptr, self._trained)) != self._addresses:
            every = zip(self._trained, self._views, self._addresses, strict=True)
            strays = [(p.detach(), view) for p, view, address in every if p.data_ptr() != address]
        for parameter, view in strays:
            view.copy_(parameter)
        if self.counts.ndim == 1:
            self._apply(gradient, self.counts.mul_(self._decays).add_(1), rate)
        else:
            stepping = torch.stack([self._switches[flag] for flag in reached]).bool()
            counts, moves = self.counts * self._decays + 1, stepping[self._owners]
            self.counts.copy_(counts.where(stepping.unsqueeze(1), self.counts))
            before = [(tensor, tensor.clone()) for tensor in (self._vector, self.means, self.squares)]
            self._apply(gradient, counts.T[:, self._owners], rate)
            for tensor, kept in before:
                tensor.copy_(tensor.where(moves, kept))
        for parameter, view in strays:
            parameter.copy_(view)

    def _apply(self, gradient: Tensor, counts: Tensor, rate: Tensor) -> None:
        kind, epsilon, decays, weight_decay, decoupled = self._rule
        if weight_decay and decoupled:
            self._vector.mul_(1 - weight_decay * rate)
        elif weight_decay:
            gradient.add_(self._vector, alpha=weight_decay)
        if kind == "sgd":
            self._vector.addcmul_(self.means.mul_(decays[0]).add_(gradient), rate, value=-1)
            return
        if kind == "rmsprop":
            direction, squares = gradient, self.squares.lerp_(gradient.square(), 1 - decays[1])
        else:
            # Adam's bias-corrected moments are weighted means, which can be kept as such: the newest
            # gradient's share is one over the decayed count of gradients.
            first, second = counts[:2].reciprocal().unbind()
            direction = self.means.lerp_(gradient, first)
            squares = self.squares.lerp_(gradient.square_(), second)
        if kind == "radam":
            self._vector.addcmul_(_rectified(direction, squares, counts, self._rule), rate, value=-1)
            return
        self._vector.addcmul_(torch.div(direction, squares.sqrt().add_(epsilon)), rate, value=-1)

    def forget(self, chosen: list[bool]) -> None:
        """Zeroes the chosen parameters' moments and step counts, so that their next step is a first one."""
        if all(chosen):
            self.counts.zero_()
        else:
            if self.counts.ndim == 1:
                self._count_apart()
            self.counts[chosen] = 0
        for moments in (self.means, self.squares):
            for piece in itertools.compress(moments.split(self._sizes), chosen):
                piece.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, "means": self.means, "squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["counts"].ndim == 2:
            self._count_apart()
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


def _rectified(means: Tensor, squares: Tensor, counts: Tensor, rule: Rule) -> Tensor:
    """RAdam's direction (Liu et al., 2020): plain momentum while too few gradients have been seen."""
    share, most = counts[1] * (1 - rule.decays[1]), 2 / (1 - rule.decays[1]) - 1
    length = most - 2 * counts[2] * (1 - share) / share
    gain = ((length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)).sqrt()
    return means * (gain / (squares.sqrt() + rule.epsilon * share.rsqrt())).where(length > 5, 1.0)
