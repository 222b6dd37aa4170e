"""`python -m rl.train` in a checkout. A wheel holds the checkout's `train.py` in this file's place."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "train.py"), run_name="__main__")
