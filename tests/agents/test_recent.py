"""CrossQ, TQC, DroQ, TD7, FlashSAC, QR-DQN, Rainbow, PQN and discrete SAC."""

import ast
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, tensor

from rl.agents.assessment import Assessment
from rl.agents.off_policy import action_values
from rl.buffers.prioritized import PrioritizedBuffer
from rl.compile.accelerator import Accelerator
from rl.core.agent import Progress
from rl.envs.gym import make_gym
from rl.nets import MLP
from rl.nets.layers import batch_norms
from rl.nets.modes import TrainingMode
from rl.runs.saved_policy import SavedPolicy
from tests.commands import ROOT, SMALL, refusal, run_here, slow, train
from tests.probes import Clock, Guess, Sampler
from tests.rollouts import CHOOSING, RECENT, Trial

FILES = ("crossq", "tqc", "droq", "td7", "qrdqn", "rainbow", "pqn", "discrete_sac", "flashsac")
COLD = {"temperature": 1e-6, "learn_temperature": False}


class InModes(Trial):
    """As in a run: in training mode only while it learns."""

    def __init__(self, name, env, **settings):
        super().__init__(RECENT[name], env, **settings)
        self.mode = TrainingMode(self.agent)

    def learn(self, *arguments):
        with self.mode:
            return super().learn(*arguments)


def actions_for(name):
    return "discrete" if name in CHOOSING else "unit"


def learned_values(name, env, times):
    settings = COLD if name in ("crossq", "tqc", "droq", "discrete_sac", "flashsac") else {}
    settings = settings | {
        "learning_rate": 0.01 if name in ("crossq", "td7") else 0.03,
        "learning_rate_schedule": "linear",
    }
    trial = InModes(name, partial(env, actions=actions_for(name)), gamma=0.5, **settings)
    trial.run(100 if name in ("crossq", "pqn", "flashsac") else 50)
    agent, step = trial.agent, {"observation": tensor(times, dtype=torch.float32).view(-1, 1)}
    features, actions = agent.policy.encoder(step), agent.policy.act(step, {}, None)[0]
    if name == "discrete_sac":
        return agent.critics(features).amax(-1)[0].tolist()
    if name == "flashsac":
        return (agent.actor_values(features, actions) * agent.return_scale.divisor).tolist()
    if name == "td7":
        fixed = agent.policy.fixed.net
        return agent.values(agent.critics, fixed, features, fixed(features), actions)[0].tolist()
    return (
        agent.policy.q(features).amax(-1) if name in CHOOSING else agent.actor_values(features, actions)
    ).tolist()


def some(*default):
    return [name if name in default else slow(name) for name in RECENT]


@pytest.mark.parametrize("name", some("tqc", "qrdqn", "discrete_sac"))
def test_a_termination_ends_the_return(name):
    assert learned_values(name, partial(Clock, 3, "both"), [0, 1, 2]) == pytest.approx(
        [1.75, 1.5, 1], abs=0.08
    )


@pytest.mark.parametrize("name", some("pqn", "rainbow"))
def test_an_env_that_only_truncates_is_worth_the_endless_sum(name):
    assert learned_values(name, partial(Clock, 2, "truncated", hidden=True), [0]) == pytest.approx(
        [2], abs=0.08
    )


@pytest.mark.parametrize("name", some())
def test_the_best_action_is_found_in_the_envs_own_units(name):
    actions = "discrete" if name in CHOOSING else "box"
    settings = {"learning_rate": 0.01, "learning_rate_schedule": "linear"}
    settings |= {"net": partial(MLP, hidden=[64], activation="relu")}
    if name not in CHOOSING:
        settings |= {"batch_size": 128} | (
            {"exploration_noise": 0.5} if name == "td7" else {"temperature": 0.01}
        )
    trial = InModes(name, partial(Guess, actions), **settings)
    trial.run(150)
    policy, env = SavedPolicy(trial.agent.policy, trial.spec, 0), Guess(actions)
    assert all(env.miss(side, policy(side)) < 0.1 for side in (0, 1))


@pytest.mark.parametrize("name", some("droq", "rainbow", "pqn"))
@pytest.mark.parametrize("generated", [False, slow(True)])
def test_compiled_it_trains_as_eager_does(name, generated, request):
    if not generated:
        request.getfixturevalue("trace_only")
    results = []
    for wrap in (Accelerator(), Accelerator(compiles=True)):
        trial = InModes(name, partial(Sampler, "tuple", actions_for(name)), wrap=wrap, learning_rate=1e-5)
        results.append((trial.run(2), torch.rand(1)))
    assert not [history["eager"] for history in wrap.histories.values() if history["eager"]]
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", [name for name in RECENT if name != "pqn"])
def test_it_writes_priorities(name):
    env = partial(Sampler, "unit", actions_for(name))
    trial = InModes(name, env, buffer=PrioritizedBuffer)
    rows = trial.collector.collect().rows
    trial.learn(rows | {"rewards": 3 * torch.rand_like(rows["rewards"])})
    assert len(trial.buffer.trees.leaves().unique()) > 10


def test_crossq_has_one_joint_pass_and_its_actor_leaves_the_critics_statistics():
    trial = InModes("crossq", partial(Sampler, "unit", "unit"), learning_starts=1000)
    trial.run(1)
    agent, (batch, _) = trial.agent, trial.buffer.sample()
    first, noise = batch_norms(agent.critics)[0], agent.noise(batch.actions)
    with trial.mode:
        agent.update(batch, noise, True)
    both = torch.cat([batch.observations["observation"], batch.next_observations["observation"]])
    assert first.batches == 1 == batch_norms(agent.policy)[0].batches
    assert first.running_mean[0, 0, 0] == pytest.approx(0.01 * both.mean())
    assert not [module for module in agent.modules() if getattr(module, "is_target", False)]


def test_droq_has_dropout_in_its_targets_and_moves_them_at_every_update():
    trial = InModes("droq", partial(Sampler, "unit", "unit"), dropout=0.5, learning_starts=1000, tau=1.0)
    trial.run(1)
    agent, (batch, _) = trial.agent, trial.buffer.sample()
    noise = agent.noise(batch.actions)
    assert (
        agent.critic_loss(batch, noise)[0] != agent.critic_loss(batch, noise)[0]
    )  # The critics are at rest.
    agent.update(batch, noise, False)
    features = agent.policy.encoder(batch.observations)
    assert torch.equal(
        *(action_values(c, features, batch.actions) for c in (agent.critics, agent.target_critics))
    )


@pytest.mark.parametrize(("name", "with_actor"), [("tqc", True), ("droq", False), ("flashsac", False)])
def test_the_targets_follow_what_a_hook_makes_of_the_critics(name, with_actor):
    trial = InModes(name, partial(Sampler, "unit", "unit"), learning_starts=1000, tau=1.0)
    trial.run(1)
    agent, (batch, _), calls = trial.agent, trial.buffer.sample(), []
    agent.after_critic_step = lambda: [each.data.fill_(0.25) for each in agent.critics.parameters()]
    agent.after_actor_step = lambda: calls.append(True)
    agent.update(batch, agent.noise(batch.actions), with_actor)
    assert torch.cat([each.flatten() for each in agent.target_critics.parameters()]).unique().tolist() == [
        0.25
    ]
    assert len(calls) == with_actor


def test_rainbow_explores_by_its_noise_alone_and_evaluates_without():
    trial = InModes("rainbow", partial(Sampler, "unit", "discrete"), noise=5.0)
    trial.run(1)
    policy, step = trial.agent.policy, {"observation": torch.zeros(50, 1, 1)}
    assert policy.epsilon == 0
    assert len(policy.act(step, {}, policy.noise((50, 1), torch.Generator()))[0].unique()) > 1
    assert len(policy.act(step, {}, None)[0].unique()) == 1


def test_td7s_embeddings_lag_by_one_and_two_periods_and_it_evaluates_the_kept_policy():
    settings = {"assessed_episodes": 2, "learning_starts": 1000, "target_period": 2, "learning_rate": 0.01}
    trial = InModes("td7", partial(Sampler, "unit", "unit"), **settings)
    trial.run(1)
    agent, step, seen = trial.agent, {"observation": torch.ones(1, 1)}, []
    kept = agent.policy.act(step, {}, None)[0]
    for number in range(1, 6):
        agent.learn_from(trial.buffer.sample()[0], number)
        seen.append(agent.policy.embeddings(step["observation"]).detach())
    assert torch.equal(agent.policy.fixed(step["observation"]), seen[3])
    assert torch.equal(agent.target_embeddings(step["observation"]), seen[1])
    assert torch.equal(agent.policy.act(step, {}, None)[0], kept)
    agent.policy.kept.follow(1.0)
    assert not torch.equal(agent.policy.act(step, {}, None)[0], kept)


def test_an_assessment_keeps_the_policy_whose_worst_episode_is_best():
    assessment, yes, no = Assessment(1, episodes=2, longer_from=4), [[True]], [[False]]

    def after(reward, steps, ends=True):
        rows = {"rewards": tensor([[[0.0]], [[reward]]]), "terminated": tensor([no, yes if ends else no])}
        return assessment.after(
            rows | {name: tensor([no, no]) for name in ("first", "truncated")}, steps, True
        )

    waits, keeps, gives_up = (False, False), (True, True), (True, False)
    assert [after(4, 1, ends=False), after(6, 2), after(9, 3), after(20, 4)] == [
        waits,
        keeps,
        gives_up,
        keeps,
    ]
    # From here on it takes two episodes, and the mark is 18.
    assert [after(30, 5), after(17, 6), after(30, 7), after(19, 8), after(18.5, 9)] == [
        *(waits, gives_up, waits, keeps, gives_up)
    ]


@pytest.mark.parametrize("name", CHOOSING)
def test_no_target_rests_on_a_forbidden_action(name):
    keys = {"discrete_sac": {}, "rainbow": {"action_masks": True, "dueling": False, "double": False}}
    keys = keys.get(name, {"action_masks": True})
    trial = InModes(name, partial(make_gym, "Taxi-v4", action_mask=True), **keys)
    rows = trial.collector.collect().rows
    agent, (field,) = trial.agent, [key for key in rows if "action_mask" in key]
    assert rows[field][:-1].gather(-1, rows["actions"][:-1]).all()
    rows[field][..., -1], rows["actions"] = 0, rows["actions"].clamp_max(4)
    losses = []
    for _ in range(2):
        torch.manual_seed(0)
        if name == "pqn":
            with torch.no_grad():
                losses.append(agent.batch(rows)["returns"].sum())
        else:
            buffer = type(trial.buffer)(trial.spec, agent.needs, torch.device("cpu"), 0, 99)
            buffer.add(rows, Progress(1, 0, 0))
            batch = buffer.sample()[0]
            losses.append(
                (agent.critic_loss(batch, None) if name == "discrete_sac" else agent.loss(batch))[0]
            )
        net = (
            agent.policy.q
            if name == "pqn"
            else agent.target_critics.net
            if name == "discrete_sac"
            else agent.target.net.net
        )
        net.biases[-1].data[..., -1] += 1000  # The last action, or the top of its distribution.
    assert math.isfinite(losses[0]) and losses[0] == losses[1]


@pytest.mark.parametrize("name", [*FILES, "vdn", "qmix", "maddpg"])
def test_it_is_one_short_file_on_public_names(name):
    text = (ROOT / f"rl/agents/{name}.py").read_text()
    assert len(text.splitlines()) <= 150
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rl."):
            assert not [alias.name for alias in node.names if alias.name.startswith("_")]
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
            if node.attr == "_replace":  # A named tuple's public method.
                continue
            assert node.value.id == "self" and (
                f"self.{node.attr} =" in text or f"self.{node.attr}," in text or f"def {node.attr}" in text
            )


def plain(inputs, outputs):
    return nn.Linear(inputs, outputs)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("agent=tqc", "env=cartpole"), "agent tqc cannot"),
        slow(("agent=flashsac", "env=cartpole"), "agent flashsac cannot"),
        slow(("agent=pqn", "env=pendulum"), "agent pqn cannot"),
        slow(("agent=crossq", "+net.normalization=layer"), "Set agent.normalization"),
        slow(("agent=tqc", "agent.dropped=25"), "agent.dropped"),
        slow(("agent=rainbow", "env=cartpole", "agent.noise=0"), "never explore"),
        slow(("agent=pqn", "env=cartpole", "buffer=per"), "on-policy"),
        slow(("agent=crossq", "+agent.tau=0.1"), "has none"),
        (("agent=droq", f"net._target_={__name__}.plain"), "agent.dropout=0"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(overrides, words):
    assert words in refusal(train, "run", *overrides)


@pytest.mark.parametrize(
    "choice",
    [
        ("net=simba", "net.width=16"),
        slow(("critic_net=simba", "net.hidden=[16]")),
        slow(("env=pendulum", "tuned=none", "net=simba", "net.width=16")),
        slow((f"net._target_={__name__}.plain", "agent.normalization=none")),
    ],
)
def test_the_papers_wide_critic_does_not_reach_another_network(choice):
    small = [o for o in SMALL["crossq"] if "hidden" not in o]
    train("run", *small, "env=mountain_car_continuous", *choice, "total_steps=80", "eval.max_steps=5")
    assert "2048" not in (Path() / "run/config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qrdqn", "rainbow", "pqn", "sac"])
def test_it_trains_on_images_with_workers_and_exports(name):
    small = [o for o in SMALL[name] if "hidden" not in o]
    train(
        "run", *small, "env=minatar", "num_workers=1", "compile=true", "total_steps=200", "eval.max_steps=20"
    )
    run_here("rl.export", "run")
    assert list(Path().glob("run/*.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["crossq", "tqc", "droq", "td7", "qrdqn", "rainbow", "pqn", "flashsac"])
@pytest.mark.parametrize(
    "vec", [("vec=gpu",), ("vec=external", "vec.autoreset_mode=same_step"), ("vec=envpool",)]
)
def test_it_trains_on_every_other_vec(name, vec):
    assert train("run", *SMALL[name], *vec, "total_steps=500", "eval.max_steps=20")["status"] == "finished"
    if vec == ("vec=gpu",):
        run_here("rl.export", "run")
