import numpy as np
import pytest
import torch

from rl.accel import backends, choice
from rl.accel.compile import Accelerator
from rl.nets.mlp import MLP
from tests.commands import SMALL, resume, train

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def rewritten(step, *inputs, onednn=True):
    """How many of the step's products go through oneDNN, and its outputs."""
    graph, state = backends.traced(step, list(inputs), onednn)
    count = sum(node.target is torch.ops.manyfold.product.default for node in graph.graph.nodes)
    return count, backends.plain(graph, state)(list(inputs))


LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).t(),
    "slice": lambda rows, columns: torch.randn(rows + 1, 2 * columns)[1:, ::2],
    "broadcast": lambda rows, columns: torch.randn(columns).expand(rows, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_product_is_numpys_in_any_layout(layout):
    torch.manual_seed(0)
    left, right, bias = LAYOUTS[layout](130, 140), LAYOUTS[layout](140, 150), torch.randn(150)
    count, (result,) = rewritten(lambda *parts: [torch.addmm(*parts)], bias, left, right)
    assert count == 1
    expected = left.double().numpy() @ right.double().numpy() + bias.numpy()
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-4)


def test_other_products_stay_as_they_are():
    large = torch.ones(128, 128)
    assert rewritten(lambda x: [x @ x], large)[0] == 1
    assert rewritten(lambda x: [x @ x], large, onednn=False)[0] == 0
    assert rewritten(lambda x: [x @ x], large.double())[0] == 0
    assert rewritten(lambda x: [x @ x], torch.ones(64, 64))[0] == 0
    count, (scaled,) = rewritten(lambda x: [torch.addmm(x, x, x, beta=3, alpha=2)], large)
    assert count == 0
    assert (scaled == 259).all()


@pytest.mark.parametrize("generated", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("copies", [None, 2])
def test_a_wide_network_has_its_eager_gradients(copies, generated):
    torch.manual_seed(0)
    net, inputs = MLP(3, 1, copies, hidden=[140, 150]), torch.randn(130, 3)

    def step(x):
        outputs = net(x)
        return [outputs.detach(), *torch.autograd.grad(outputs.square().mean(), list(net.parameters()))]

    count, results = rewritten(step, inputs)
    assert count == 3 * (copies or 1)  # The middle layer: forward, and a gradient for each factor.
    if generated:
        results = Accelerator(inductor=True, onednn=True)(step)(inputs)
    torch.testing.assert_close(results, step(inputs))


@pytest.mark.slow
def test_a_resume_keeps_the_library_that_the_run_began_with(monkeypatch):
    monkeypatch.setattr(backends, "compiled", lambda graph, examples, state: backends.plain(graph, state))
    wide = (*SMALL["dqn"], "net.hidden=[256,256]", "agent.batch_size=32", "compile=true", "total_steps=80")
    for name, pays in (("mkl", False), ("onednn", True)):
        monkeypatch.setattr(choice, "_onednn_pays", lambda pays=pays: pays)
        train(name, *wide)
    assert resume("mkl", "total_steps=120")["exact"]
    monkeypatch.setattr(choice, "_onednn_pays", lambda: False)  # As on another processor.
    assert not resume("onednn", "total_steps=120")["exact"]
