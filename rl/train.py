"""`rl.train` in a checkout. A wheel holds the checkout's `train.py` in this file's place."""

import runpy
from pathlib import Path

__file__ = str(Path(__file__).resolve().parents[1] / "train.py")
train = runpy.run_path(__file__, run_name=__name__)["train"]
