"""`make test-gpu`. Each test also has a slow case on the CPU, with a stand-in for CUDA's capture."""

import os

import pytest
import torch

from rl.compile import choice
from tests.commands import slow
from tests.compile.stand_ins import without_a_gpu

_NEEDS_A_GPU = pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=[pytest.param("cuda", marks=_NEEDS_A_GPU), slow("cpu")])
def device(request, monkeypatch):
    if request.param == "cpu":
        choose, gpu = choice.chosen_accelerator, torch.device("cuda")
        without_a_gpu(monkeypatch)
        monkeypatch.setattr(choice, "chosen_accelerator", lambda given, _, *rest: choose(given, gpu, *rest))
        yield "cpu"
        return
    yield "cuda"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError:  # After some errors a process can never use CUDA again. xdist starts a new one.
        os._exit(1)
