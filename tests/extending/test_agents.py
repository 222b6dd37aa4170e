"""Variants of the shipped agents: heads, optimisers of their own, open rows and diagnostics."""

import inspect
import json

import hydra
import pytest
from omegaconf import OmegaConf

import rl
from rl.config.nodes import located
from tests.commands import QUICK, ROOT, SMALL, refusal, rows, slow, summary, train
from tests.extending import own_code
from tests.extending.own_code import named
from tests.training.test_repeatability import assert_resumes_exactly


@pytest.mark.parametrize(("agent", "variant"), [("ppo", own_code.WithHead), ("sac", own_code.CriticWithHead)])
def test_a_parameter_that_a_subclass_adds_trains(agent, variant):
    train("run", *SMALL[agent], named("agent", variant), "agent.learning_rate=0.01", "total_steps=200")
    assert 0.02 < rows("run", "learn/scale")[-1]["learn/scale"] < 3
    assert rl.load_policy("run").env_steps >= 200


def test_a_misspelt_key_that_kwargs_would_pass_up_is_refused():
    assert "gaol" in refusal(train, "run", *SMALL["ppo"], named("agent", own_code.WithHead), "+agent.gaol=1")


@pytest.mark.slow
def test_a_torch_optimizer_a_scheduler_and_a_counter_in_attributes_resume_exactly():
    assert_resumes_exactly(*SMALL["ppo"], named("agent", own_code.WithTorchOptimizer))


def test_a_parameter_that_no_optimizer_owns_is_an_error():
    message = refusal(train, "run", *SMALL["ppo"], named("agent", own_code.Unowned), "total_steps=64")
    assert "No optimiser owns the agent's parameter late" in message


@pytest.mark.parametrize(
    ("agent", "overrides"),
    [
        ("dqn", ("buffer=uniform",)),
        ("dqn", ("buffer=per", "agent.n_step=3")),
        slow("dqn", ("buffer=per", "agent.n_step=3", "num_workers=1", "eval.process=false")),
        ("ppo", ("agent.normalize_observations=false",)),
        slow("ppo", ("agent.normalize_observations=false", "num_workers=2", "vec=subproc")),
    ],
)
def test_fields_from_the_info_and_the_policy_reach_the_batch(agent, overrides):
    variant = named("agent", own_code.OpenDQN if agent == "dqn" else own_code.OpenPPO)
    env = ("env=gym", "env.id=tests.habits:Choosing-v0")
    train("run", *SMALL[agent], *env, variant, *overrides, "total_steps=300")
    row = rows("run", "learn/time")[-1]
    assert row["learn/annotation_error"] == row["learn/info_error"] == 0
    assert 2 < row["learn/time"] < 5


def test_a_diagnostic_that_is_not_finite_is_logged_as_missing():
    assert train("run", *SMALL["ppo"], named("agent", own_code.Diagnosing), "total_steps=128")["eval_return"]
    assert rows("run", "learn/kl") and not rows("run", "learn/empty_mean") + rows("run", "learn/ratio")
    json.dumps(rows("run"), allow_nan=False)


def test_a_nan_loss_ends_the_run():
    assert "diverged" in refusal(train, "run", *SMALL["ppo"], named("agent", own_code.NaNLoss))
    assert summary("run")["status"] == "failed"


def test_a_callback_can_change_the_learning_rate():
    class Halving(rl.Callback):
        def on_round(self, run):
            run.agent.optimizer.learning_rate.start /= 2

    settings = ("agent.learning_rate=0.008", "agent.learning_rate_schedule=constant", "log.every=1")
    rl.fit(*QUICK, *SMALL["ppo"], *settings, "total_steps=128", callbacks=[Halving()], folder="run")
    rl.fit("resume=run", "total_steps=192", callbacks=[Halving()])
    rates = [row["learn/learning_rate"] for row in rows("run", "learn/kl")]
    assert rates == pytest.approx([0.008, 0.004, 0.002])


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn", "td3", "sac", "td7", "pqn"])
def test_the_defaults_in_python_and_in_yaml_agree(name):
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        node = OmegaConf.to_container(hydra.compose("config", ["env=gym", f"agent={name}"]).agent)
    parameters = inspect.signature(located(node.pop("_target_"), "agent").__init__).parameters
    node.pop("action_masks", None)  # On in a config, and off for programs from before there were masks.
    node.pop("share_parameters", None)  # The framework acts on it.
    node = {key: tuple(value) if isinstance(value, list) else value for key, value in node.items()}
    assert node == {key: parameters[key].default for key in node}
