"""make test-slurm: jobs that a real Slurm requeues, with W&B online to the stand-in."""

import ipaddress
import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.cli.test_wandb import key, server  # noqa: F401
from tests.commands import QUICK, ROOT, SMALL, Started, has_logged, merged, rows, summary, train, until
from tests.platforms.slurm import Cluster

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("key")]

# Long enough to be caught running. With no checkpoint on the way, only the signal's can save any work.
SETTINGS = (*SMALL["ppo"], "vec=subproc", "total_steps=20000", "log.every=500", "checkpoint.every=0")


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


def check_resumed_once(folder, log, stand_in, *overrides):
    record, ending = json.loads(Path(folder, "provenance.json").read_text()), summary(folder)
    assert (len(record["starts"]), ending["status"], ending["exact"]) == (2, "finished", True)
    assert 0 < int(log.partition("Resuming at env step ")[2].split()[0].strip(".,")) < 20000, log
    assert ending["weights_sha256"] == train(f"{folder}-whole", *SETTINGS, *overrides)["weights_sha256"]
    run = stand_in.runs[record["id"]]
    assert (run.rows, run.summary["weights_sha256"]) == (rows(folder), ending["weights_sha256"])


def test_a_sweep_whose_jobs_are_requeued_gives_the_weights_of_one_go(cluster, server):  # noqa: F811
    """Slurm requeues one job, which gets SIGTERM. The other gets the notice, and requeues itself."""
    arguments = merged(*QUICK, *SETTINGS, "logger=wandb", "seed=0,1", "hydra/launcher=submitit_slurm")
    with Started(ROOT / "train.py", "-m", *arguments, "hydra.sweep.dir=sweep", **cluster.environment) as run:
        until(lambda: run.process.poll() is not None or has_logged("sweep/0", 2)())
        assert run.process.poll() is None, run.output
        array = cluster.jobs()[0].partition("_")[0]
        cluster.run("scontrol", "requeue", f"{array}_0")
        until(has_logged("sweep/1", 2))
        assert {ipaddress.ip_address(address).is_loopback for address in cluster.addresses()} == {True}
        cluster.run("scancel", "--signal=USR2", f"{array}_1")
        assert run.process.wait(600) == 0, run.output
        until(lambda: not cluster.jobs())
        assert run.leaves_nothing()
    for job in (0, 1):
        log = Path(f"sweep/.submitit/{array}_{job}/{array}_{job}_0_log.err").read_text()
        check_resumed_once(f"sweep/{job}", log, server, f"seed={job}")


@pytest.mark.parametrize("prefix", ["exec", "srun"])
def test_a_requeued_sbatch_job_resumes_itself(cluster, server, prefix):  # noqa: F811
    arguments = merged(*QUICK, *SETTINGS, "logger=wandb", "hydra.run.dir=run")
    command = shlex.join([prefix, sys.executable, str(ROOT / "train.py"), *arguments])
    options = ("--parsable", "--requeue", "--output=log", "--open-mode=append")
    job = cluster.run("sbatch", *options, f"--wrap=export PYTHONPATH={shlex.quote(str(ROOT))}; {command}")
    until(has_logged("run", 2))
    cluster.run("scontrol", "requeue", job)
    until(lambda: not cluster.jobs(), seconds=600)
    assert "JobState=COMPLETED" in cluster.run("scontrol", "show", "job", job), Path("log").read_text()
    check_resumed_once("run", Path("log").read_text(), server)
