"""The adapters of Isaac Lab and ManiSkill, on stand-ins that keep those packages' rules."""

import re
import signal
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import gymnasium
import hydra
import pytest
import torch

import rl
from rl.config.composing import initialized
from rl.config.defaults import settle_networks
from rl.core.errors import ConfigError
from rl.envs.robots.isaaclab import IsaacLab
from rl.envs.robots.maniskill import ManiSkill
from rl.envs.robots.mjlab import Mjlab
from rl.envs.robots.tasks import changed
from tests.commands import ROOT, Started, refusal, resume, rows, train
from tests.simulators.manual import robots_commands, run_small

STAND_INS = Path(__file__).with_name("stand_ins")
CPU, GPU = torch.device("cpu"), torch.device("cuda:1")
SMALL = ("vec=gpu", "tuned=none", "net.hidden=[8]", "agent.rollout_steps=8", "agent.epochs=1", "log.every=1")
POINT = ("env=isaaclab", "env.task=Isaac-Point", *SMALL, "vec.num_envs=8")


@pytest.fixture
def stand_ins(monkeypatch):
    registered, interrupt = set(gymnasium.registry), signal.getsignal(signal.SIGINT)
    monkeypatch.syspath_prepend(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS), prepend=":")
    with torch.backends.cudnn.flags(enabled=True):
        yield
    signal.signal(signal.SIGINT, interrupt)
    for name in set(gymnasium.registry) - registered:
        del gymnasium.registry[name]
    for name in [name for name in sys.modules if name.startswith(("isaaclab", "mani_skill"))]:
        del sys.modules[name]


@pytest.mark.parametrize("task", ["Isaac-Point", "Isaac-Point-Direct"])
def test_isaac_lab_gives_true_last_observations_and_leaves_other_histories_alone(stand_ins, task):
    env = IsaacLab(task, 2, CPU)
    start = env.reset(2**40)["policy"].clone()
    sys.modules["isaaclab.envs"].running[0].episode_length_buf[0] = 2  # Two steps from its time-out.
    for clock in range(1, 4):
        observations, _, terminated, truncated, infos = env.step(torch.ones(2, 1))
        assert not terminated.any() and truncated.tolist() == [clock == 2, False]
        history = start + torch.tensor([clock - 1, clock])
        assert torch.allclose(observations["history"][1], history[1])
        if clock == 2:
            last = infos["final_obs"]
            assert torch.allclose(last["history"], history) and torch.allclose(last["policy"], start + 2)
            assert observations["history"][0].max() < 1
            assert infos["log"] == {"Episode/steps": 4, "Resets": 1}
        else:
            assert "final_obs" not in infos and not infos["log"]


def test_a_finite_horizon_terminates(stand_ins):
    env = IsaacLab("Isaac-Point", 1, CPU, {"is_finite_horizon": True, "episode_length_s": 0.5})
    assert [bool(flag) for flag in env.step(torch.zeros(1, 1))[2:4]] == [True, False]


@pytest.mark.parametrize(
    ("task", "keys", "critic", "moved", "bound"),
    [
        ("Isaac-Point", {}, ["critic"], 5, torch.inf),
        ("Isaac-Point-Clipped", {}, ["policy", "critic"], 2, torch.inf),
        ("Isaac-Point-Clipped", {"clip_actions": 3}, ["policy", "critic"], 3, torch.inf),
        ("Isaac-Point-Direct", {"action_bound": 5}, ["policy"], 5, 5),
    ],
)
def test_roles_and_clipping_follow_the_tasks_config_for_rsl_rl(stand_ins, task, keys, critic, moved, bound):
    env = IsaacLab(task, 1, CPU, **keys)
    assert (env.actor_keys, env.critic_keys) == (["policy"], critic)
    # Bounds would rescale PPO's actions, which clip_actions does not do in rsl_rl.
    assert env.action_space == gymnasium.spaces.Box(-bound, bound, (1,))
    start = float(env.reset(0)["policy"])
    assert float(env.step(torch.tensor([[5.0]]))[0]["policy"]) - start == pytest.approx(moved)


def test_a_reset_returns_to_the_curriculums_start_or_to_its_loaded_state(stand_ins):
    env = IsaacLab("Isaac-Point", 2, CPU, presets=["rough"], curriculum_step=100)
    task = sys.modules["isaaclab.envs"].running[0]
    terrain = task.scene.terrain
    for _ in range(9):
        env.step(torch.zeros(2, 1))
    state, origins = env.state_dict(), terrain.env_origins.clone()
    env.reset(0)
    assert (task.common_step_counter, terrain.terrain_levels.tolist()) == (100, [0, 0])
    env.load_state_dict(state)
    env.reset(0)
    assert (task.common_step_counter, terrain.terrain_levels.tolist()) == (109, [2, 2])
    assert terrain.env_origins.equal(origins)


def test_isaac_lab_leaves_the_runs_signal_handlers(stand_ins):
    signal.signal(signal.SIGINT, handler := lambda *_: None)
    IsaacLab("Isaac-Point", 1, CPU).close()
    assert signal.getsignal(signal.SIGINT) is handler


def test_isaac_lab_trains_and_resumes_with_staggered_episodes(stand_ins):
    first = train("run", *POINT, "total_steps=128", "eval.episodes=0")
    (built,) = sys.modules["isaaclab.envs"].built
    assert len(set(built.episode_length_buf.tolist())) > 1
    second = resume("run", "total_steps=256")
    assert first["exact"] and not second["exact"]
    assert "cannot save its episodes" in second["inexact"]
    assert sys.modules["isaaclab.envs"].built[1].common_step_counter == second["env_steps"] // 8
    assert {row["train/length"] for row in rows("run", "train/length")} == {4}
    assert rows("run", "train/Episode/steps")[-1]["train/Episode/steps"] == 4
    assert rl.load_policy("run")({"policy": [0.5]}).shape == (1,)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["Isaac-Point", "Isaac-Point-Direct"])
def test_isaac_lab_is_evaluated_under_default_settings(stand_ins, task):
    found = train("run", "env=isaaclab", f"env.task={task}", "vec=gpu", "vec.num_envs=8", "total_steps=400")
    assert len(sys.modules["isaaclab.envs"].built) == 1
    assert rows("run", "eval/length")[-1]["eval/length"] == 4 and found["env_steps"] >= 400


@pytest.mark.slow
def test_the_manuals_commands_run(stand_ins):
    lines = [line for line in robots_commands() if re.search("env=(isaaclab|maniskill)", line)]
    assert len(lines) == 2
    for number, line in enumerate(lines):
        run_small(line, f"run-{number}")


@pytest.mark.parametrize(
    ("task", "size"),
    [("Mjlab-Cartpole-Balance", (256, [64, 64])), ("my.tasks:Walk", (4096, [512, 256, 128]))],
)
def test_mjlabs_preset_suits_the_task(task, size):
    with initialized(ROOT / "conf"):
        config = hydra.compose("config", ["env=mjlab", f"env.task={task}", "vec=gpu"])
    assert (config.vec.num_envs, config.net.hidden) == size
    assert config.agent.learning_rate_schedule == "adaptive"


def test_another_network_gets_none_of_the_presets_keys():
    overrides = ["env=mjlab", "vec=gpu", "net=simba"]
    with initialized(ROOT / "conf"):
        config = hydra.compose("config", overrides, return_hydra_config=True)
        settle_networks(config, config.hydra.runtime.choices, overrides)
    assert set(config.net) == {"_target_", "width", "blocks"}


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "status"), [("ppo", 0), ("sac", 1)])
def test_isaac_sims_exit_keeps_a_failed_runs_status(agent, status):
    overrides = ("env=isaaclab", "env.task=Isaac-Point", "vec=gpu", "vec.num_envs=8", "total_steps=100")
    with Started.training("run", *overrides, f"agent={agent}", PYTHONPATH=f"{ROOT}:{STAND_INS}") as run:
        assert run.wait() == status, run.output
        assert ("env.action_bound" in run.output) == bool(status)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IsaacLab("Isaac-Piont", 1, CPU), "not registered. Did you mean Isaac-Point?"),
        (lambda: IsaacLab("CartPole-v1", 1, CPU), "not registered"),
        (lambda: IsaacLab("no_such:Isaac-Point", 1, CPU), "there is no module no_such"),
        (lambda: IsaacLab("Isaac-Handover", 1, CPU), "several agents"),
        (lambda: IsaacLab("Isaac-Buttons", 1, CPU), "Choose one with a Box"),
        (lambda: IsaacLab("Isaac-Point", 1, CPU, presets=["smooth"]), "Unknown preset"),
        (lambda: IsaacLab("Isaac-Point", 1, CPU, {"scene": {"num_envs": 2}}), "given by vec.num_envs"),
        (lambda: IsaacLab("Isaac-Point", 1, CPU, {"rewards": {"distanse": None}}), "mean distance?"),
        (lambda: ManiSkill("Reach-v2", 1, CPU), "Did you mean Reach-v1?"),
        (lambda: ManiSkill("Reach-v1", 2, CPU), "Use device=cuda, or vec.num_envs=1"),
        (lambda: ManiSkill("Reach-v1", 1, CPU, {"obs": "rgb"}), "env.kwargs does not suit Reach-v1"),
        (lambda: ManiSkill("Reach-v1", 1, CPU, {"num_envs": 2}), "given by vec.num_envs"),
        (lambda: ManiSkill("Reach-v1", 2, GPU, {"reconfiguration_freq": 1}, False), "all end together"),
        (lambda: ManiSkill("Kitchen-v1", 1, CPU), "python -m mani_skill.utils.download_asset Kitchen-v1"),
        (lambda: ManiSkill("Blind-v1", 1, CPU), "needs a Vulkan device"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(stand_ins, make, message):
    with pytest.raises(ConfigError) as caught:
        make()
    assert message in str(caught.value)


@pytest.mark.parametrize("adapter", [Mjlab, IsaacLab, ManiSkill])
def test_a_missing_extra_is_named(adapter):
    with pytest.raises(ConfigError, match=rf"pip install -e '\.\[{adapter.__name__.lower()}\]'") as caught:
        adapter("Task", 1, CPU)
    assert ("new virtual environment" in str(caught.value)) == (adapter is not ManiSkill)


def test_another_mujoco_beside_mjlab_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda _: ["tyro>=1.0.1", "mujoco~=3.11.0"])
    monkeypatch.setattr(metadata, "version", {"mjlab": "1.6.1", "mujoco": "4.2.0"}.get)
    with pytest.raises(ConfigError, match=r"needs mujoco~=3\.11\.0, and 4\.2\.0 is installed\. In a new"):
        Mjlab("Task", 1, CPU)


def test_an_older_isaac_lab_is_refused(stand_ins, monkeypatch):
    monkeypatch.delattr("isaaclab.app.launch_simulation")
    with pytest.raises(ConfigError, match="needs Isaac Lab 3"):
        IsaacLab("Isaac-Point", 1, CPU)


def test_another_backend_is_refused():
    assert "needs vec=gpu" in refusal(train, "run", "env=mjlab", "vec=subproc")


@pytest.mark.parametrize("ignore", [True, False])
def test_maniskill_reports_the_step_and_not_the_partial_reset(stand_ins, ignore):
    env = ManiSkill("Reach-v1", 2, GPU, ignore_terminations=ignore)
    assert env._env.unwrapped.backends == ("physx_cuda:1", "sapien_cuda:1")
    env.reset(2**40)
    *_, third, fourth = [env.step(torch.tensor([[1.0], [0.25]])) for _ in range(4)]
    observations, _, terminated, truncated, infos = fourth if ignore else third
    assert infos["success"].tolist() == [True, False]
    assert (terminated.tolist(), truncated.tolist()) == ([not ignore, False], [ignore, ignore])
    assert infos["final_obs"][:, 0].tolist() == ([4, 1] if ignore else [3, 0.75])
    assert observations[:, 0].tolist() == ([0, 0] if ignore else [0, 0.75])


@pytest.mark.parametrize("obs_mode", ["state", pytest.param("rgb", marks=pytest.mark.slow)])
def test_maniskill_trains_and_logs_its_success_rate(stand_ins, obs_mode):
    task = ("env=maniskill", "env.task=Reach-v1", f"+env.kwargs.obs_mode={obs_mode}", "vec.num_envs=1")
    here = ("eval.num_envs=1", "eval.process=false")
    train("run", *task, *SMALL, "agent.minibatch_size=8", "total_steps=24", *here)
    assert rows("run", "train/success_rate") and rows("run", "eval/success_rate")[-1]["eval/length"] == 4


@dataclass(frozen=True)
class Term:
    func: object = lambda env, std=1: None
    scale: float = 1.0
    range: tuple = (0, 1)
    params: dict = field(default_factory=dict)


def test_a_change_to_a_tasks_config_reaches_only_its_own_key():
    shared = Term()
    config = {"actor": shared, "critic": shared, "push": shared, "sensors": (shared, shared)}
    changes = {"actor": {"range": [2, 3], "params": {"std": 5}}, "push": None, "sensors": {1: {"scale": 2}}}
    assert changed(config, changes, "cfg") == {
        "actor": Term(range=(2, 3), params={"std": 5}),
        "critic": Term(),
        "push": None,
        "sensors": (Term(), Term(scale=2)),
    }
    typo = {"params": {"stdd": 5}}
    for wrong in (
        3,
        {"scale": "big"},
        {"scale": {"x": 1}},
        {"func": "max"},
        {"scael": 2},
        {"range": 1},
        typo,
    ):
        with pytest.raises(ConfigError, match=r"^cfg\.actor"):
            changed(config, {"actor": wrong}, "cfg")
