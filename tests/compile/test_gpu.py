"""pytest -m gpu"""

import pytest
import torch

import rl
from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import Accelerator
from rl.core.agent import Progress
from rl.envs import classic
from rl.training.collector import Collector
from rl.vec.device.autoreset import AutoresetEnvs
from tests.commands import SMALL, curve, resume, sweep, train
from tests.rollouts import AGENTS, OFF_POLICY, SMALL_NET

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
CASES = [*((name, UniformBuffer) for name in AGENTS), *((name, PrioritizedBuffer) for name in OFF_POLICY)]


def trained(name, buffer, wrap):
    """Four rounds under a falling learning rate. In the last, any wait for the GPU is an error."""
    device = torch.device("cuda", 0)
    envs = AutoresetEnvs(classic.CartPole() if "qn" in name else classic.Pendulum(), 4, device, stagger=True)
    envs.check = lambda rows: None  # Runs after the rollout, and reads one number.
    torch.manual_seed(0)
    with device:
        agent = AGENTS[name](envs.spec, SMALL_NET, learning_rate_schedule="linear")
    replay, collector = buffer(envs.spec, agent.needs, device, 0), Collector(envs, device, 0)
    agent.accelerate(wrap)
    replay.accelerate(wrap)
    collector.start(agent.policy, 8, wrap, None)
    try:
        for done in range(4):
            torch.cuda.set_sync_debug_mode("error" if done == 3 else "default")
            progress = Progress(32, done / 4, (done + 1) / 4)
            replay.add(collector.collect().rows, progress)
            agent.learn(replay, progress)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return dict(agent.named_parameters())


@pytest.mark.parametrize(("name", "buffer"), CASES)
def test_captured_steps_train_as_eager_ones_do_and_never_sync(name, buffer):
    eager, captured = (trained(name, buffer, Accelerator(capture=capture)) for capture in (False, True))
    torch.testing.assert_close(eager, captured, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_compiled_and_captured_steps_train_as_eager_ones_do(name):
    eager, fast = (trained(name, UniformBuffer, Accelerator(on, on)) for on in (False, True))
    torch.testing.assert_close(eager, fast, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        (*SMALL["ppo"], "vec=gpu"),
        (*SMALL["ppo"], "vec=subproc"),
        (*SMALL["sac"], "vec=gpu", "buffer=per"),
        (*SMALL["dqn"], "num_workers=2", "buffer.storage=host"),
    ],
)
def test_a_gpu_run_resumes_and_its_policy_opens_on_the_cpu(overrides):
    train("run", *overrides, "device=cuda", "compile=auto", "total_steps=300")
    summary = resume("run", "total_steps=600")
    assert (summary["status"], summary["exact"]) == ("finished", True)
    policy = rl.load_policy("run")
    assert policy.action_space.contains(policy(policy.observation_space.sample()))


def test_a_convolutional_run_repeats_and_leaves_the_gpu_as_it_was():
    overrides = *SMALL["ppo"], "env=harvest", "agent=ippo", "vec=gpu", "total_steps=300", "eval.max_steps=5"
    first, second = (train(name, *overrides, "device=cuda", "compile=auto") for name in "ab")
    assert first["weights_sha256"] == second["weights_sha256"]
    assert not torch.backends.cudnn.deterministic
    before = torch.cuda.get_rng_state()
    rl.load_policy("a")
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
def test_a_batch_repeats_and_its_members_agree_with_lone_runs(name, capsys):
    overrides = *SMALL[name], "vec=gpu", "tuned_vec=none", "device=cuda", "compile=auto"
    overrides += ("total_steps=130", "log.every=60", "eval.episodes=0")
    for folder in "first", "second":
        sweep(folder, *overrides, "hydra/launcher=batched", "seed=0,1", "agent.gamma=0.9,0.97")
    assert "member by member" not in capsys.readouterr().err
    assert curve("first/2") == curve("second/2")
    train("alone", *overrides, "seed=1", "agent.gamma=0.9")
    assert curve("first/2") == [pytest.approx(row, rel=2e-3, abs=2e-4) for row in curve("alone")]
