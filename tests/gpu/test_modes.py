"""Every agent, buffer and batched env, under each `compile` and `precision`."""

import pytest

from rl.compile.accelerator import Accelerator
from tests.commands import OFFLINE, REPLAY_TEAMS, ROOT, SMALL, curve, train
from tests.training.test_memory_nets import remembering

BATCHED = "vec=gpu", "tuned_vec=none"
# These agents' small runs have teams on the host, or no envs.
ON_HOST = "ippo", "mappo", *REPLAY_TEAMS, *OFFLINE
CLASSIC = "cartpole", "acrobot", "mountain_car", "mountain_car_continuous", "pendulum_parts"
_TEAM = *SMALL["ppo"], *BATCHED, "tuned=none", "agent=mappo"
_SMALL_GRID = "env.num_agents=2", "net=cnn_minatar"
CASES = {
    **{name: own if name in ON_HOST else (*own, *BATCHED) for name, own in SMALL.items()},
    "discrete sac": (*SMALL["sac"], *BATCHED, "env=cartpole"),
    "ppo with a transformer": (*remembering("ppo", "transformer"), *BATCHED),
    "sac with a gru": (*remembering("sac", "gru"), *BATCHED),
    "buffer=per": (*SMALL["sac"], *BATCHED, "buffer=per", "agent.n_step=3"),
    "buffer=her": (*SMALL["dqn"], "env=bit_flipping", "buffer=her"),
    "buffer.storage=host": (*SMALL["dqn"], *BATCHED, "buffer.storage=host"),
    **{f"env={name}": (*SMALL["ppo"], *BATCHED, f"env={name}") for name in CLASSIC},
    **{f"env={name}": (*_TEAM, f"env={name}") for name in ("mpe", "lbf")},
    **{f"env={name}": (*_TEAM, f"env={name}", *_SMALL_GRID) for name in ("harvest", "cleanup")},
}
PRECISIONS = {"fp32": 5e-3, "tf32": 5e-2, "bf16": 5e-2}  # With the tolerance of each.
# A low rate keeps rounding from changing an action.
SHORT = "total_steps=150", "log.every=50", "eval.episodes=0", "agent.learning_rate=1e-5"


def test_no_buffer_is_left_out():
    used = {"uniform", "per", "her", "lap", "per_rainbow"}  # The last two are TD7's and Rainbow's own.
    assert used == {path.stem for path in (ROOT / "conf/buffer").glob("*.yaml")}


def widened(overrides):
    """bfloat16 takes only layers of 64 by 64 or more."""
    return [
        each.replace("hidden=[16]", "hidden=[64,64]").replace("width=8", "width=64") for each in overrides
    ]


def assert_trains_as_eager_does(name, mode, precision, device, monkeypatch):
    overrides = *widened(CASES[name]), *SHORT, f"device={device}", f"precision={precision}"
    train(f"eager-{precision}", *overrides, "compile=false")
    histories, close = {}, Accelerator.close
    with monkeypatch.context() as patch:
        patch.setattr(Accelerator, "close", lambda self: (histories.update(self.histories), close(self)))
        train(precision, *overrides, f"compile={mode}")
    reasons = [own["eager"] for own in histories.values() if own["eager"]]
    assert histories and not [why for why in reasons if not why.startswith("as a whole")]
    wanted, tolerance = curve(f"eager-{precision}"), PRECISIONS[precision]
    assert any(key.startswith("learn/") for key in wanted[-1])
    assert curve(precision) == [pytest.approx(row, rel=tolerance, abs=tolerance / 5) for row in wanted]


@pytest.mark.parametrize("name", CASES)
def test_through_inductor(name, device, monkeypatch):
    """A build takes most of a minute, so the cases take the precisions in turn."""
    precision = list(PRECISIONS)[list(CASES).index(name) % len(PRECISIONS)]
    assert_trains_as_eager_does(name, "true", precision, device, monkeypatch)


@pytest.mark.parametrize("name", CASES)
def test_captured(name, device, monkeypatch):
    for precision in PRECISIONS:
        if device == "cuda" or precision != "tf32":  # On a CPU that is fp32.
            assert_trains_as_eager_does(name, "cudagraphs", precision, device, monkeypatch)
