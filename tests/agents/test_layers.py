import math

import pytest
import torch
from torch import tensor

from rl.nets import MLP, Residual
from rl.nets.layers import BatchRenorm, WeightNoise, given_noise, noisy_layers, stochastic


def test_batch_renorm_warms_up_as_batch_norm_and_then_corrects_within_limits():
    layer, batch = BatchRenorm(1, momentum=0.5, epsilon=0, warm_up=0), tensor([[1.0], [3.0], [5.0]])
    assert layer(batch).flatten().tolist() == [-1, 0, 1]  # Its mean is 3, and its variance 4.
    assert (layer.running_mean, layer.running_var) == (1.5, 2.5)
    running = [(x - 1.5) / math.sqrt(2.5) for x in (1, 3, 5)]
    assert layer.eval()(batch).flatten().tolist() == pytest.approx(running)
    outputs = layer.train()(batch.requires_grad_())
    assert outputs.flatten().tolist() == pytest.approx(running)
    assert torch.autograd.grad(outputs.sum(), batch)[0].abs().max() < 1e-6  # Through the batch's own mean.
    assert layer(100 * batch).flatten().tolist() == pytest.approx([5 - 3, 5, 5 + 3])


def test_factorised_noise_on_fixed_numbers():
    layer = WeightNoise(4, 2, scale=1.0).eval()  # Each weight's scale is 1/2.
    inputs, outputs = tensor([[1.0, 2, 0, 0]]), tensor([[10.0, 20]])
    assert torch.equal(layer(inputs, outputs), outputs)
    with given_noise([layer], tensor([[4.0, -9, 1, 1, 16, -1]])):
        assert layer(inputs, outputs).tolist() == [[10 + 4 * (2 - 6 + 1) / 2, 20 - (2 - 6 + 1) / 2]]


@pytest.mark.parametrize("kind", [MLP, Residual])
@pytest.mark.parametrize("asked", [{"noise": 0.5}, {"dropout": 0.5}])
def test_noise_is_fresh_in_each_pass_and_absent_in_evaluation(kind, asked):
    net, x = kind(3, 2, **asked), torch.ones(4, 3)
    assert not torch.equal(net(x), net(x))
    assert torch.equal(net.eval()(x), net(x))
    with stochastic(net):
        assert not torch.equal(net(x), net(x))
    assert torch.equal(net(x), net(x))
    assert bool(noisy_layers(net)) == ("noise" in asked)


@pytest.mark.parametrize("normalization", ["layer", "batch"])
def test_the_copies_of_an_mlp_share_nothing(normalization):
    net = MLP(3, 1, copies=2, normalization=normalization, noise=0.5)
    slopes = torch.autograd.grad(net(torch.randn(8, 3))[0].square().sum(), list(net.parameters()))
    assert all(slope[0].any() and not slope[1].any() for slope in slopes)
