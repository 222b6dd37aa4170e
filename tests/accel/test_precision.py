import numpy as np
import pytest
import torch

from rl.accel import precision
from rl.compile.accelerator import Accelerator
from rl.nets import MLP
from tests.commands import SMALL, refusal, resume, train


def rounded(values):
    """To 8 bits, ties to even."""
    fractions, exponents = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.rint(fractions * 256) / 256, exponents)


FORMS = {
    "linear": lambda x, w, b: torch.nn.functional.linear(x, w.T, b),
    "addmm": lambda x, w, b: torch.addmm(b, x, w),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[None], w[None])[0],
    "matmul": lambda x, w, b: x @ w + b,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_wide_product_rounds_its_factors_and_a_narrow_one_does_not(form):
    torch.manual_seed(0)
    x, w, b = (
        torch.randint(-300, 300, (5, 64)).float(),
        torch.eye(64).roll(1, 1) * 3,
        torch.full((64,), 0.001),
    )
    with precision.while_learning("bf16"):
        wide, narrow = FORMS[form](x, w, b), FORMS[form](x, w[:, :9], b[:9])
    assert wide.dtype == torch.float32
    assert np.allclose(wide, rounded(3 * rounded(x.roll(1, 1))) + 0.001, rtol=1e-7, atol=0)
    assert np.allclose(narrow, 3 * x.roll(1, 1)[:, :9] + 0.001, rtol=1e-7, atol=0)


def test_compiled_gradients_are_the_eager_ones():
    torch.manual_seed(0)
    net, x = MLP(3, 1, 2, hidden=[64, 64]), torch.randn(32, 3)

    def step(x):
        return torch.autograd.grad(net(x).square().mean(), list(net.parameters()))

    with precision.while_learning("bf16"):
        eager, compiled = step(x), Accelerator(compiles=True)(step)(x)
    torch.testing.assert_close(eager, compiled, rtol=1e-2, atol=1e-5)
    assert not torch.allclose(step(x)[1], compiled[1], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_keeps_its_precision_and_resumes_exactly(compiled, capsys):
    overrides = *SMALL["sac"], "net.hidden=[64,64]", f"compile={compiled}", "eval.max_steps=5"
    overrides += ("agent.learning_rate_schedule=constant",)
    shas = {
        name: train(name, *overrides, f"precision={name}", "total_steps=96")["weights_sha256"]
        for name in ("fp32", "tf32", "bf16")
    }
    assert shas["fp32"] == shas["tf32"] != shas["bf16"]
    assert "tf32 needs a GPU" in capsys.readouterr().err
    train("half", *overrides, "precision=bf16", "total_steps=80")
    assert "precision" in refusal(resume, "half", "precision=fp32")
    assert resume("half", "total_steps=96")["weights_sha256"] == shas["bf16"]
