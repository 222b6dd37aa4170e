"""Networks, and the ways in and out of them."""

from rl.nets.cnn import CNN
from rl.nets.memory import GRU, LSTM, Memory
from rl.nets.mlp import MLP
from rl.nets.residual import Residual
from rl.nets.transformer import Transformer
from rl.nets.unit_residual import UnitResidual

__all__ = ["CNN", "GRU", "LSTM", "MLP", "Memory", "Residual", "Transformer", "UnitResidual"]
