"""`eval.episodes=0`: the run, its policies, sweeps, searches and reports."""

import json
from pathlib import Path

import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import rl
from rl.core.errors import ConfigError
from tests.commands import SMALL, refusal, rows, run_here, slow, summary, sweep, train

OFF = (*SMALL["ppo"], "total_steps=64", "eval.episodes=0", "eval.every=64")
SHORT = "+env.kwargs.max_episode_steps=5"


def counted():
    with Path("builds.txt").open("a") as file:
        file.write("x")
    return TimeLimit(PendulumEnv(), 5)


def counted_batch(num_envs):
    return SyncVectorEnv([counted] * num_envs)


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        ("counted", ["vec=sync"]),
        slow("counted", ["vec=thread", "eval.process=true"]),
        slow("counted", ["vec=subproc"]),
        slow("counted", ["num_workers=1"]),
        slow("counted_batch", ["vec=external"]),
    ],
)
def test_only_the_training_envs_are_built(target, keys):
    Path("env").mkdir()
    Path("env/counted.yaml").write_text(f"_target_: {__name__}.{target}")
    found = train("run", "--config-dir=.", "env=counted", *OFF, *keys)
    assert Path("builds.txt").read_text() == "xxxx"
    assert (found["status"], found["eval_return"], found["best_eval_return"]) == ("finished", None, None)
    assert not rows("run", "eval/return")
    assert rl.load_policy("run").env_steps == found["env_steps"]
    with pytest.raises(ConfigError, match="no policy 'best', since it has had no evaluation"):
        rl.load_policy("run", "best")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["vec=gpu"], ["vec=envpool"], ["vec=mujoco", "env=hopper"]])
def test_batched_backends_train_to_the_same_weights(keys):
    on, off = train("on", *OFF, *keys, "eval.episodes=2", "eval.max_steps=5"), train("off", *OFF, *keys)
    assert (off["weights_sha256"], off["eval_return"]) == (on["weights_sha256"], None)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["eval.video=true", "+eval.envs.heavy.kwargs.g=13"])
def test_what_needs_evaluation_is_refused(key):
    assert "which eval.episodes=0 turns off" in refusal(train, "run", *OFF, key)


@pytest.mark.slow
def test_a_sweep_is_reported_by_its_training_returns(capsys):
    sweep("sweep", *OFF, SHORT, "seed=0,1")
    assert "".join(capsys.readouterr()).count("finished, with evaluation off") == 2
    run_here("rl.report", "sweep")
    assert "Values of train/return" in capsys.readouterr().out
    header, values = (line.split(",") for line in Path("sweep/report/table.csv").read_text().splitlines())
    mean = sum(rows(f"sweep/{job}")[-1]["train/return"] for job in "01") / 2
    assert float(values[header.index("Mean")]) == pytest.approx(mean, abs=0.01)
    run_here("rl.evaluate", "sweep/0", "--episodes=2", "--json")
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 2


@pytest.mark.slow
def test_a_search_needs_a_training_metric():
    optuna = pytest.importorskip("optuna")
    search = *OFF, SHORT, "hydra/sweeper=optuna", "agent.gamma=interval(0.9,1.0)", "hydra.sweeper.n_trials=1"
    search += "hydra.sweeper.seeds=[0]", "hydra.sweeper.fresh_seeds=[1]"
    assert "add hydra.sweeper.metric=train/return" in refusal(sweep, "search", *search)
    sweep("search", *search, "hydra.sweeper.metric=train/return")
    study = optuna.load_study(study_name="search", storage="sqlite:///search/study.db")
    assert study.best_value == rows("search/trials/0/seed0")[-1]["train/return"]
    assert summary("search/winner/trial0/seed1")["status"] == "finished"
