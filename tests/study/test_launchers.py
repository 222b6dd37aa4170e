"""One small real run through each way to start jobs in other processes."""

from pathlib import Path

import pytest

from tests.commands import QUICK, ROOT, SMALL, Started, merged, refusal, summary, sweep, train
from tests.training.test_ranks import finished, shas

SHORT = (*SMALL["ppo"], "total_steps=256", "eval.max_steps=9")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The weights of seeds 0 and 1, each from a run on its own."""
    runs = [train(tmp_path_factory.mktemp("plain") / "run", *SHORT, f"seed={seed}") for seed in (0, 1)]
    return [run["weights_sha256"] for run in runs]


def swept(*overrides):
    with Started.sweep("sweep", *SHORT, "seed=0,1", *overrides) as run:
        assert run.wait() == 0, run.output
        assert run.leaves_nothing()
    return [summary(f"sweep/{job}")["weights_sha256"] for job in (0, 1)]


@pytest.mark.slow
def test_joblib_jobs_with_subprocess_envs_give_the_weights_of_plain_runs(plain):
    assert swept("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "vec=subproc") == plain


@pytest.mark.slow
def test_submitits_local_jobs_give_the_weights_of_plain_runs(plain):
    assert swept("hydra/launcher=submitit_local") == plain
    assert len(list(Path("sweep/.submitit").glob("*/*_result.pkl"))) == 2


@pytest.mark.slow
def test_submitit_is_handed_no_credential():
    message = refusal(sweep, "sweep", *SHORT, "hydra/launcher=submitit_local", "+env.kwargs.token=swordfish")
    assert "env.kwargs.token holds a credential" in message
    assert not any(b"swordfish" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.slow
def test_two_torchrun_ranks_learn_together(plain):
    finished(ROOT / "train.py", *merged(*QUICK, *SHORT, "hydra.run.dir=run"))
    first, second = shas("run")
    assert first == second != plain[0]
    assert (summary("run")["status"], summary("run")["env_steps"]) == ("finished", 256)
