"""Networks, and the ways in and out of them."""

from rl.nets.cnn import CNN
from rl.nets.mlp import MLP
from rl.nets.residual import Residual

__all__ = ["CNN", "MLP", "Residual"]
