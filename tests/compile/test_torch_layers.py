"""Torch's own Python code is followed like any other. Its layers and distributions must compile."""

import contextlib
import dataclasses
import enum
import typing

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from rl.accel.optimizer import Optimizer
from rl.compile.accelerator import Accelerator
from tests.commands import slow


class Kind(enum.Enum):
    SQUARE = 1


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: float = 2.0


class Named(typing.NamedTuple):
    first: torch.Tensor


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return values.view_as(values)

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0]


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
    layer.register_forward_hook(lambda _, __, output: 2 * output)
    return layer


def autocast(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x).float()


def annotated(layer, x):
    def inner(y: typing.Optional[torch.Tensor], z: typing.Sequence[int] = ()) -> list[int]:  # noqa: UP045
        return typing.cast(typing.Any, y)

    with contextlib.nullcontext(), torch.enable_grad():
        return inner(layer(x)) * (Kind(1) == Kind.SQUARE) * float(np.sqrt(np.prod(x.shape)))


def penalised(layer, x):
    inputs = (x + 0).requires_grad_()
    return torch.autograd.grad(layer(inputs).tanh().sum(), inputs, create_graph=True)[0]


def linear():
    return nn.Linear(4, 4)


def called(layer, x):
    return layer(x)


def first(layer, x):
    return layer(x)[0]


def normal(layer, x):
    squashed = distributions.TransformedDistribution(
        distributions.Independent(distributions.Normal(layer(x), 1.0, False), 1, False),
        distributions.TanhTransform(),
        False,
    )
    one, other = (distributions.Normal(layer(x) * k, k, False) for k in (1, 2))
    return (
        squashed.log_prob(x.tanh() / 2).mean()
        + distributions.kl_divergence(one, one).mean() * 0
        + other.rsample()
    )


def categorical(layer, x):
    choices = distributions.Categorical(logits=layer(x), validate_args=False)
    return choices.log_prob(choices.sample()) + choices.entropy()


# Each makes a module, and uses it on inputs of [2, 3, 4].
LAYERS = {
    "convolutions": (
        lambda: nn.Sequential(nn.Conv1d(3, 2, 3, padding="same"), nn.MaxPool1d(2), nn.Flatten()),
        called,
    ),
    "images": (
        lambda: nn.Sequential(
            nn.Unflatten(1, (1, 3)),
            nn.Conv2d(1, 2, 2),
            nn.BatchNorm2d(2),
            nn.AdaptiveAvgPool2d(1),
            nn.Upsample(2),
        ),
        called,
    ),
    "norms": (lambda: nn.Sequential(linear(), nn.LayerNorm(4), nn.GroupNorm(1, 3), nn.RMSNorm(4)), called),
    "activations": (
        lambda: nn.Sequential(linear(), nn.GELU(), nn.PReLU(), nn.Mish(), nn.Softmax(-1), nn.GLU()),
        called,
    ),
    "sliced": (lambda: nn.Sequential(linear(), nn.ReLU(), linear()), lambda net, x: net[:2](x) + net[-1](x)),
    "dict": (
        lambda: nn.ModuleDict({"a": linear()}),
        lambda net, x: net["a"](x) + sum(p.sum() for p in net.parameters()),
    ),
    "lstm": (lambda: nn.LSTM(4, 4, batch_first=True), first),
    "gru": (lambda: nn.GRU(4, 4), first),
    "cell": (lambda: nn.LSTMCell(4, 4), lambda cell, x: cell(x[0])[0]),
    "attention": (lambda: nn.MultiheadAttention(4, 2), lambda layer, x: layer(x, x, x)[0]),
    "transformer": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
        called,
    ),
    "embedding": (lambda: nn.Embedding(4, 4), lambda layer, x: layer(x.argmax(-1))),
    "weight norm": (lambda: parametrizations.weight_norm(linear()), called),
    "spectral norm": (lambda: parametrizations.spectral_norm(linear()), called),
    "hooks": (hooked, called),
    "function": (linear, lambda layer, x: Reversed.apply(layer(x))),
    "autocast": (linear, autocast),
    "annotations": (linear, annotated),
    "penalty": (linear, penalised),
    "records": (
        linear,
        lambda layer, x: dataclasses.replace(Pair(Named(layer(x))._replace().first), second=3).first,
    ),
    "operators": (
        linear,
        lambda layer, x: torch.einsum("bij,bkj->bik", 1 - layer(x), 2 / (2 + x**2)).norm(dim=0).split(2)[0],
    ),
    "losses": (
        linear,
        lambda layer, x: (
            functional.smooth_l1_loss(layer(x), x)
            + functional.cross_entropy(layer(x[0]), x[1].argmax(-1))
            + functional.cosine_similarity(functional.normalize(functional.pad(layer(x), (1, -1))), x)
        ),
    ),
    "normal": (linear, normal),
    "categorical": (linear, categorical),
}


@pytest.mark.parametrize(
    ("name", "built"),
    [
        *((name, False) for name in ("transformer", "hooks", "function", "normal")),
        *(slow(name, True) for name in LAYERS),
    ],
)
def test_it_compiles_and_computes_the_same(name, built, request):
    if not built:
        request.getfixturevalue("trace_only")
    make, use = LAYERS[name]
    results = []
    for wrap in (Accelerator(), Accelerator(compiles=True)):
        torch.manual_seed(0)
        module = make()
        optimizer = Optimizer(module.parameters(), 0.01, epsilon=1e-3)
        step = wrap(lambda x: optimizer.minimize(use(module, x).square().mean()))  # noqa: B023
        results.append([[step(torch.randn(2, 3, 4)) for _ in range(3)], module.state_dict()])
    assert [(own["eager"], own["retraces"]) for own in wrap.histories.values()] == [(None, 0)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
