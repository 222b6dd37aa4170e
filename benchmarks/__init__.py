"""Manyfold beside its peers. Run one at a time on an idle machine: python -m benchmarks.NAME"""

import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
