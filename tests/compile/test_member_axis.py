"""A batch's steps on a member axis, as a GPU runs them. Here the CPU stands in, and nothing is captured."""

import contextlib
import functools
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from rl.compile import batched_graphs, member_axis
from rl.compile.accelerator import Accelerator, CompiledBlock, Step
from rl.compile.batched_reads import read
from rl.core.errors import TrainingError
from rl.study.member_state import MemberState
from rl.system.batch import Batch, Member
from rl.system.signals import StopRequest
from tests.commands import REPLAY_TEAMS, SMALL, curve, slow, summary, sweep, train
from tests.compile.stand_ins import without_a_gpu
from tests.compile.test_launches import READS

BATCHED = "hydra/launcher=batched"
SHORT = ("total_steps=130", "log.every=60", "eval.episodes=0", "device=cpu")
ON_DEVICE = ("vec=gpu", "tuned_vec=none")


@pytest.fixture
def launches(monkeypatch):
    counts = Counter()
    without_a_gpu(monkeypatch, lambda: counts.update(["launches"]))
    return counts


def together(jobs):
    """Each job's result, when they run as the members of one batch."""
    with contextlib.closing(StopRequest()) as stop, (batch := Batch(stop)).cleanup:

        def after_the_others(slot):
            batch.members[slot].end_turn()
            return jobs[slot]()

        for slot in range(len(jobs)):
            batch.start(slot, functools.partial(after_the_others, slot), MemberState(stop, _Everything()))
        batch.run(len(jobs), lambda member: None)
    return [member.result for member in batch.members]


class _Everything:
    def __contains__(self, name):
        return True


def training(make, shape, seed, calls, scale, wrap=lambda step: step):
    """A job that takes `calls` steps of SGD with clipping, and returns all of the network's state."""

    def job():
        torch.manual_seed(seed)
        net = make()
        parameters = list(net.parameters())

        def step(inputs):
            outputs = net(inputs + scale * torch.randn_like(inputs))
            outputs = outputs[0] if isinstance(outputs, tuple) else outputs
            loss = functional.huber_loss(outputs, torch.ones_like(outputs), delta=scale)
            gradients = torch.autograd.grad(loss, parameters)
            norm = torch.linalg.vector_norm(torch.cat([each.flatten() for each in gradients]))
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.data.add_(gradient / norm.clamp(min=scale), alpha=-scale)
            return loss.detach()

        update = wrap(step)
        losses = [update(torch.randn(shape)) for _ in range(calls)]
        return [*losses, *net.state_dict().values(), torch.rand(())]

    return job


class Lookup(nn.Embedding):
    def forward(self, inputs):
        return super().forward(inputs.argmax(-1))


LAYERS = {
    "dropout": (lambda: nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.LayerNorm(4)), (5, 3)),
    "batch norm": (lambda: nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.ELU()), (5, 3)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.MaxPool2d(2), nn.Softmax(1)), (2, 2, 5, 5)),
    "gru": (lambda: nn.GRU(3, 4), (2, 5, 3)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1), (3, 2, 4)),
    "embedding": (lambda: Lookup(3, 4), (5, 3)),
}


@pytest.mark.parametrize("name", [n if n in ("dropout", "batch norm") else slow(n) for n in LAYERS])
def test_members_with_other_seeds_coefficients_and_counts_each_train_as_alone(name, launches):
    cases = [(0, 3, 0.1), (1, 1, 0.1), (2, 2, 0.25)]
    compiled = lambda step: Step(Accelerator(capture=True), step)  # noqa: E731
    found = together([training(*LAYERS[name], *case, compiled) for case in cases])
    assert launches["launches"] == 3
    for case, result in zip(cases, found, strict=True):
        torch.testing.assert_close(result, training(*LAYERS[name], *case)(), rtol=1e-4, atol=1e-5)


@settings(max_examples=15)
@given(st.lists(st.lists(st.sampled_from("abc"), max_size=5), min_size=1, max_size=4))
def test_the_merged_order_keeps_each_members_calls_in_their_order(calls):
    requests = {
        member: [(stack, place) for place, stack in enumerate(own)] for member, own in enumerate(calls)
    }
    stacks, steps = batched_graphs._merged(requests)
    for member, own in requests.items():
        assert [
            (stack, step[member]) for stack, step in zip(stacks, steps, strict=True) if member in step
        ] == own
    if all(own == calls[0][: len(own)] for own in calls):
        assert len(stacks) == len(calls[0])


def test_a_ring_is_written_in_place_and_only_by_the_members_that_call(launches):
    rings = [torch.zeros(2**19) for _ in range(3)]

    def job(ring, counts):
        def step(number):
            ring.index_copy_(0, torch.ones(1, dtype=torch.int64) * number, torch.ones(1) * 7)
            return ring[torch.arange(3)].sum()

        return CompiledBlock(Accelerator(capture=True), step).each((n,) for n in range(counts))

    found = together([functools.partial(job, *case) for case in zip(rings, (3, 1, 2), strict=True)])
    assert found == [[7, 14, 21], [7], [7, 14]]
    assert [ring.sum() for ring in rings] == [21, 7, 14]


ASSERTING = {
    "gather": (lambda table, places: table.gather(0, places), (1, 3, 2)),
    "take": (lambda table, places: table.take(places), (1, 3, -1)),
    "scatter_reduce": (lambda table, places: table.scatter_reduce(0, places, table + 5, "amax"), (1, 3, 2)),
    "nll_loss": (
        lambda table, places: functional.nll_loss(table[None], places, reduction="none"),
        (1, 3, -100),
    ),
    "bce": (
        lambda table, p: functional.binary_cross_entropy(p * 1.0, table[1:2])[None],
        (0.5, torch.nan, 1.0),
    ),
}


@pytest.mark.parametrize("name", ASSERTING)
def test_an_operand_out_of_range_fails_its_member_alone(name, launches):
    function, values = ASSERTING[name]

    def job(value):
        step = Step(Accelerator(capture=True), function)
        for _ in range(2):
            step(torch.arange(3.0), torch.tensor(values[:1]))
        return read(step(torch.arange(3.0), torch.tensor([value])), on_gpu=True)

    found = together([functools.partial(job, value) for value in values])
    assert isinstance(found[1], TrainingError)
    for slot in (0, 2):
        assert found[slot] == pytest.approx(
            function(torch.arange(3.0), torch.tensor([values[slot]])).tolist()
        )


def test_a_members_power_has_the_same_bits_whatever_the_others_exponents(launches):
    def job(exponent):
        return Step(Accelerator(capture=True), lambda bases: bases**exponent)(torch.linspace(0.1, 9, 64))

    alike, unlike = (
        together([functools.partial(job, each) for each in (3.0, other)]) for other in (3.0, 0.7)
    )
    assert torch.equal(alike[0], unlike[0])


def agree(folder, *overrides):
    """The job's rows are an eager lone run's, to rounding."""
    train(f"{folder}-alone", *overrides)
    assert curve(folder) == [pytest.approx(row, rel=2e-3, abs=2e-4) for row in curve(f"{folder}-alone")]
    assert any(key.startswith("learn/") for key in curve(folder)[-1])


AGENTS = [name for name in SMALL if name not in (*REPLAY_TEAMS, "dagger", "bc", "td3_bc", "iql")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("ppo", ON_DEVICE),
        *((name, ()) for name in AGENTS),
        *((name, ON_DEVICE) for name in ("a2c", "dqn", "td3", "sac", "pqn")),
        ("ppo", ("vec=subproc", "vec.num_processes=1")),
        ("ppo", ("agent.memory=4",)),
        ("sac", ("precision=bf16", "net.hidden=[64,64]")),
        ("sac", ("net._target_=tests.member_probes.Normalised", "++net.hidden=8")),
    ],
    ids=str,
)
def test_every_agents_members_agree_with_lone_runs(name, more, monkeypatch, capsys):
    overrides = *SMALL[name], *SHORT, *more, "+callbacks.draw._target_=tests.member_probes.Drawing"
    looped, whole = set(), member_axis.MemberAxis._one_by_one

    def noted(axis, own, operands):
        if not any(isinstance(operand, list) for operand in operands.values()):  # Rings are not stacked.
            looped.add(str(own[0].operation))
        whole(axis, own, operands)

    with monkeypatch.context() as patch:
        without_a_gpu(patch)
        patch.setattr(member_axis.MemberAxis, "_one_by_one", noted)
        sweep("sweep", *overrides, BATCHED, "seed=0,1", "agent.gamma=0.9,0.97")
    output = capsys.readouterr().err
    assert "Training 4 jobs as one batch" in output
    assert "member by member" not in output
    agree("sweep/1", *overrides, "seed=0", "agent.gamma=0.97")
    agree("sweep/2", *overrides, "seed=1", "agent.gamma=0.9")
    assert not looped


@pytest.mark.parametrize("name", [slow("ppo"), slow("sac")])
def test_an_update_has_as_many_operations_for_six_members_as_for_two(name, launches, monkeypatch):
    sizes, whole = {}, member_axis.MemberAxis.__init__

    def counted(axis, traces, faults, is_scan):
        whole(axis, traces, faults, is_scan)
        sizes.setdefault(len(faults), set()).add(len(axis.trace.calls))

    monkeypatch.setattr(member_axis.MemberAxis, "__init__", counted)
    varied = "agent.clip_range=0.1,0.2" if name == "ppo" else "agent.tau=0.1,0.2"
    for seeds in (1, 3):
        sweep(f"sweep{seeds}", *SMALL[name], *SHORT, *ON_DEVICE, BATCHED, f"seed=range({seeds})", varied)
    assert sizes[2] == sizes[6]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("sac", 3), ("ppo", 128), ("sac", 128)])
def test_a_rounds_launches_and_waits_do_not_grow_with_the_members(name, size, launches, monkeypatch):
    rounds, end_round = [], Member.end_round

    def counting(member, in_step):
        end_round(member, in_step)
        if not member.slot:
            rounds.append(Counter(launches))

    def counted(method):
        return lambda *args, **kwargs: launches.update(["waits"]) or method(*args, **kwargs)

    monkeypatch.setattr(Member, "end_round", counting)
    for method in READS - {"nonzero", "cpu"}:
        monkeypatch.setattr(torch.Tensor, method, counted(getattr(torch.Tensor, method)))
    overrides = *SMALL[name], *SHORT, *ON_DEVICE, "log.every=1000", "total_steps=300"
    overrides += ("total_steps=150", "+env.kwargs.max_episode_steps=11") * (name == "sac")
    sweep("sweep", *overrides, BATCHED, f"seed=range({size})")
    assert rounds[-3] - rounds[-4] == {"launches": 5 if name == "ppo" else 4, "waits": 1}


@pytest.mark.parametrize("how", [slow("stop"), slow("raise"), slow("diverge")])
def test_a_member_that_ends_changes_no_other(how, launches):
    overrides = *SMALL["sac"], *SHORT, *ON_DEVICE, BATCHED, "seed=0,1,2"
    ending = "+callbacks.end={_target_:tests.member_probes.Ending,seed:${seed},how:%s}"
    sweep("whole", *overrides, ending % "none")
    with contextlib.suppress(SystemExit):
        sweep("cut", *overrides, ending % how)
    for job in (0, 2):
        assert summary(f"cut/{job}")["weights_sha256"] == summary(f"whole/{job}")["weights_sha256"]
    assert summary("cut/1")["status"] == ("finished" if how == "stop" else "failed")
    assert summary("cut/1")["env_steps"] < 130


@pytest.mark.slow
def test_an_interrupted_batch_goes_on_in_its_slots(launches, monkeypatch):
    overrides = *SMALL["sac"], *SHORT, *ON_DEVICE, BATCHED, "seed=0,1", "total_steps=70,160"
    ending = "+callbacks.end={_target_:tests.member_probes.Ending,seed:${seed},how:%s}"
    sweep("whole", *overrides, ending % "none")
    with pytest.raises(SystemExit):
        sweep("cut", *overrides, ending % "SIGTERM")
    assert [summary(f"cut/{job}")["status"] for job in range(4)] == ["finished"] * 2 + ["interrupted"] * 2
    seats, whole = set(), batched_graphs.Seat.__init__

    def noted(seat, member, *rest):
        seats.add((member.slot, member.batch.size))
        whole(seat, member, *rest)

    monkeypatch.setattr(batched_graphs.Seat, "__init__", noted)
    sweep("cut", *overrides, ending % "SIGTERM")
    assert seats == {(2, 4), (3, 4)}
    for job in range(4):
        assert summary(f"cut/{job}")["weights_sha256"] == summary(f"whole/{job}")["weights_sha256"]
        assert summary(f"cut/{job}")["exact"]


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [slow("ppo", "ReadsItsLoss", "reads a tensor's value"), slow("sac", "Resamples", "multinomial draws")],
)
def test_a_step_that_cannot_be_batched_runs_member_by_member_with_one_line(
    name, kind, cause, monkeypatch, capsys
):
    overrides = *SMALL[name], *SHORT, *ON_DEVICE, f"agent._target_=tests.member_probes.{kind}"
    with monkeypatch.context() as patch:
        without_a_gpu(patch)
        sweep("sweep", *overrides, BATCHED, "seed=0,1,2")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "member by member" in line]
    assert cause in line
    agree("sweep/2", *overrides, "seed=2")
