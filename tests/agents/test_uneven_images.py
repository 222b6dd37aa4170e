"""A uint8 image is scaled to [0, 1] whatever its bounds."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl.core.spec import EnvSpec
from rl.nets.preprocessor import Preprocessor


@pytest.mark.parametrize("side", [4, 64])
@pytest.mark.parametrize(("low", "high"), [(1, [255] * 3), (16, [235] * 3), (0, [255, 255, 1])])
def test_each_elements_upper_bound_becomes_one(side, low, high):
    high = np.broadcast_to(np.uint8(high), (side, side, 3)).copy()
    spec = EnvSpec(spaces.Box(low, high, dtype=np.uint8), spaces.Discrete(2))
    features = Preprocessor(spec, normalize=False)({"observation": torch.from_numpy(high)[None]})
    torch.testing.assert_close(features, torch.ones(1, high.size))
