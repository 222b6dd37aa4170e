import io
import json
import pickle
import resource
import shutil
import signal
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence

import rl
from rl.core.errors import ManyfoldError
from rl.runs import archive
from tests.commands import ROOT, SMALL, probe, refusal, resume, summary, train


@pytest.fixture
def run(finished_run):
    return shutil.copytree(finished_run, Path("run"))


def newest(run):
    return max(run.glob("checkpoints/step-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def rewrite(path, member, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in (members | {member: change(members[member])}).items():
            new.writestr(name, data)


def test_values_come_back_as_they_were():
    part = {"a": [1, 2**100, 0.1, None, "é", (True, b"\0")], "b": {1: np.float32(2), "$": np.eye(3)[::2].T}}
    archive.write(Path("file"), {"part": part, "tensors": [torch.tensor(3), torch.zeros(0, 2)]})
    back = archive.read(Path("file"))
    assert repr(back["part"]) == repr(part)
    torch.testing.assert_close(back["tensors"], [torch.tensor(3), torch.zeros(0, 2)])
    with pytest.raises(ManyfoldError, match="object at part/x"):
        archive.write(Path("file"), {"part": {"x": object()}})
    assert data_equivalence(archive.read(Path("file"))["part"]["b"]["$"], part["b"]["$"])


def test_a_large_array_is_neither_copied_to_save_nor_to_load():
    large = torch.arange(40_000_000, dtype=torch.int32)
    tracemalloc.start()
    archive.write(Path("file"), {"large": large})
    back = archive.read(Path("file"))["large"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 3
    assert torch.equal(back, large)
    with open("file", "r+b") as file:
        file.seek(100_000_000)
        file.write(b"\xff" * 4)
    with pytest.raises(archive.DamagedCheckpointError, match="CRC"):
        archive.read(Path("file"))


def test_only_the_last_few_and_the_best_are_kept(finished_run):
    names = sorted(path.name for path in (finished_run / "checkpoints").iterdir())
    assert names == ["best.ckpt", *(f"step-{step:012d}.ckpt" for step in (256, 448, 640))]
    assert rl.load_policy(finished_run, 448).env_steps == 448
    with pytest.raises(ManyfoldError, match="Choose from: final, best, 640, 448, 256"):
        rl.load_policy(finished_run, 5)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, damage, capsys):
    wanted, data = summary(run), bytearray(newest(run).read_bytes())
    with zipfile.ZipFile(newest(run)) as file:
        data[max(file.infolist(), key=lambda info: info.file_size).header_offset + 400] ^= 1
    newest(run).write_bytes({"truncated": data[:-100], "flipped": data, "empty": b""}[damage])
    assert resume(run)["weights_sha256"] == wanted["weights_sha256"]
    assert "damaged" in (messages := capsys.readouterr().err)
    assert "Resuming at env step 448" in messages


def test_a_newer_format_is_refused_and_nothing_changes(run):
    rewrite(newest(run), "format.json", lambda _: '{"format": 3}')
    before = contents(run)
    assert "format 3" in refusal(resume, run)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("seed=1", "seed=1 contradicts"),
        ("agent.gamma=0.5", "agent.gamma=0.5 contradicts"),
        ("agent=sac", "which has agent=ppo"),
        ("+env.kwargs.g=3", "env.kwargs.g=3 contradicts"),
        ("total_steps=5", "can only grow"),
        ("agent.gama=1", "Did you mean agent.gamma"),
    ],
)
def test_a_contradicting_override_is_refused_and_nothing_changes(run, override, cause):
    before = contents(run)
    assert cause in refusal(resume, run, override)
    assert contents(run) == before
    assert not list(Path().glob("runs/*"))


def test_overrides_that_agree_are_accepted(run):
    assert resume(run, *SMALL["ppo"], "seed=0", "logger=none", "total_steps=700")["env_steps"] >= 700


def test_no_run_overwrites_another_and_only_a_run_is_resumed(run):
    before = contents(run)
    assert "already holds a run" in refusal(train, run)
    assert contents(run) == before
    assert "is not a run folder" in refusal(resume, run / "checkpoints")
    assert "is not a run folder" in refusal(resume, "nowhere")
    assert not Path("nowhere").exists()


def test_a_full_disk_keeps_the_last_good_checkpoint(run):
    """A limit on the size of files makes the kernel refuse the write, as a full disk does."""
    saved, limits = contents(run / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    del saved[run / "checkpoints/best.ckpt"]
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (newest(run).stat().st_size * 3 // 4, limits[1]))
    try:
        assert "Cannot write" in refusal(resume, run, "total_steps=700")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert saved.items() <= contents(run / "checkpoints").items()
    assert not list(run.glob("checkpoints/.*"))
    assert resume(run)["status"] == "finished"


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_checkpoint_runs_no_code(run):
    pickled = io.BytesIO()
    np.save(pickled, np.array([Trap()]), allow_pickle=True)
    with zipfile.ZipFile(run / "checkpoints/best.ckpt") as file:
        member = next(name for name in file.namelist() if name.endswith(".npy"))
    rewrite(run / "checkpoints/best.ckpt", member, lambda _: pickled.getvalue())
    with pytest.raises(ManyfoldError, match="holds objects"):
        rl.load_policy(run, "best")
    call = {"_target_": "builtins.open", "_args_": ["sprung", "w"]}
    rewrite(newest(run), "blueprint.json", lambda data: json.dumps(json.loads(data) | {"net": call}))
    with pytest.raises(ManyfoldError, match="no subclass"):
        rl.load_policy(run)
    assert not Path("sprung").exists()
    pickle.loads(pickle.dumps(Trap()))
    assert Path("sprung").exists()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (
            (*SMALL["ppo"], *probe("Faulty", fault="nan_observation", at=21)),
            "Sub-env 0 gave a non-finite observation (nan) at vector step 21",
        ),
        (
            (*SMALL["sac"], *probe("Faulty", fault="nan_reward", at=3)),
            "non-finite reward (nan) at vector step 3",
        ),
        ((*SMALL["sac"], *probe("Faulty", fault="huge_reward")), "critic_loss"),
        ((*SMALL["td3"], "buffer=per", "agent.learning_rate=1e30"), "diverged"),
    ],
)
def test_a_non_finite_number_stops_the_run_before_a_checkpoint(overrides, cause):
    assert cause in refusal(train, "run", *overrides, "checkpoint.every=1", "total_steps=900")
    assert summary("run")["status"] == "failed"
    assert all(parameter.isfinite().all() for parameter in rl.load_policy("run").module.parameters())


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_runs_of_format_1_still_open_and_resume(name):
    """The folders in tests/data are what users have stored. Never make them again."""
    run = shutil.copytree(ROOT / "tests/data/format-1" / name, Path("run"))
    wanted = json.loads((run / "expected.json").read_text())
    for which in ("final", "best"):
        action = rl.load_policy(run, which)(np.float32(wanted["observation"]))
        assert action.tolist() == pytest.approx(wanted[which], abs=1e-5)
    assert resume(run, "total_steps=400")["status"] == "finished"
    assert summary(run)["eval_return"] == pytest.approx(wanted["eval_return_at_400"], rel=1e-3)
