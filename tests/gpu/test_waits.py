"""A captured round never waits for the GPU. On a CPU, only its results are checked."""

import contextlib

import pytest
import torch

from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import Accelerator
from rl.core.agent import Progress
from rl.envs import classic
from rl.nets.modes import TrainingMode
from rl.training.collector import Collector
from rl.vec.device.autoreset import AutoresetEnvs
from tests.rollouts import AGENTS, CHOOSING, OFF_POLICY, RECENT, SMALL_NET

CASES = [*((n, UniformBuffer) for n in AGENTS | RECENT), *((n, PrioritizedBuffer) for n in OFF_POLICY)]


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def trained(name, buffer, wrap, device):
    """Four rounds under a falling learning rate. In the last, any wait for the GPU is an error."""
    rules = classic.CartPole() if "qn" in name or name in CHOOSING else classic.Pendulum()
    envs = AutoresetEnvs(rules, 4, device, stagger=True)
    envs.check = lambda rows: None  # Runs after the rollout, and reads one number.
    torch.manual_seed(0)
    with device:
        agent = (AGENTS | RECENT)[name](envs.spec, SMALL_NET, learning_rate_schedule="linear")
    replay, collector = buffer(envs.spec, agent.needs, device, 0), Collector(envs, device, 0)
    learning = TrainingMode(agent)
    agent.accelerate(wrap)
    replay.accelerate(wrap)
    collector.start(agent.policy, 8, wrap, None)
    with contextlib.closing(wrap):
        for done in range(4):
            with (
                no_waits()
                if done == 3 and wrap.capture and device.type == "cuda"
                else contextlib.nullcontext()
            ):
                progress = Progress(32, done / 4, (done + 1) / 4)
                replay.add(collector.collect().rows, progress)
                with learning:
                    metrics = agent.learn(replay, progress)
        return {name: float(value) for name, value in metrics.items()}


@pytest.mark.parametrize(("name", "buffer"), CASES)
def test_captured_rounds_learn_as_eager_ones_do_and_never_wait(name, buffer, device):
    place = torch.empty(0, device=device).device
    eager, captured = (trained(name, buffer, Accelerator(capture=on), place) for on in (False, True))
    assert captured == pytest.approx(eager, rel=5e-3, abs=1e-4)
