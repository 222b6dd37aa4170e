"""IPPO, MAPPO, memory, action masks and images, on envs whose answers are known."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import rl
from rl.agents.dqn import DQN
from rl.agents.ppo import PPO
from rl.agents.separate import separate_agents
from rl.core.rows import Transitions, fresh_starts
from rl.core.spec import EnvSpec
from rl.envs.wrappers import WithActionMask
from rl.nets import CNN
from rl.nets.preprocessor import Image
from rl.runs.saved_policy import SavedPolicy
from tests.agents.test_updates import LINEAR, fill
from tests.commands import QUICK, SMALL, merged, probe, refusal, rows, slow, team_probe, train
from tests.probes import UNIT
from tests.rollouts import AGENTS, RECURRENT, TEAMS, Trial
from tests.team_probes import Legal, Recall, Roles, Shifts, Spot

SOLO = AGENTS | {"ppo-gru": RECURRENT}
FAST = {"learning_rate": 0.02, "learning_rate_schedule": "linear"}


def separately(make):
    return lambda spec, net, **settings: separate_agents(partial(make, net=net, **settings), spec)


@pytest.mark.parametrize("make", [*TEAMS.values(), separately(TEAMS["mappo-gru"]), AGENTS["a2c"]])
def test_junk_in_a_dead_agents_slot_changes_no_gradient(make):
    states = []
    for junk in (False, True):
        trial = Trial(make, Shifts)
        for _ in range(2):
            got = trial.collector.collect().rows
            if junk:
                absent, idle = ~got["alive"] & ~got["truncated"], ~got["alive"]
                got["observation"][absent], got["log_probs"][idle], got["actions"][idle] = np.nan, np.nan, 77
                got["rewards"][1:][idle[:-1]] = np.nan
                got.get("carry.actor", torch.zeros(*idle.shape))[idle] = np.nan
            trial.learn(got)
        # Adam's moments are the gradients' running means; the normalisers are in here too.
        states.append(
            {name: value for name, value in trial.agent.state_dict().items() if "carry" not in name}
        )
    assert any(value.any() for name, value in states[0].items() if name.endswith("optimizer.squares"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "scales", "apart"),
    [
        (TEAMS["ippo"], (1, 1), True),
        (partial(TEAMS["ippo"], agent_id=False), (1, 1), False),
        (separately(TEAMS["mappo"]), (1000, 0.001), True),
    ],
)
def test_agents_tell_themselves_apart_by_an_id_or_their_own_networks(make, scales, apart):
    trial = Trial(make, partial(Roles, scales), **FAST)
    trial.run(10)
    actions = SavedPolicy(trial.agent.policy, trial.spec, 0)(Roles().reset()[0])
    assert actions == {0: 0, 1: 1} if apart else actions[0] == actions[1]


@pytest.mark.parametrize(("name", "wanted"), [("mappo", [100, 300]), ("ippo", [200, 200])])
def test_only_a_central_critic_sees_the_state_and_it_answers_in_the_returns_units(name, wanted):
    settings = {
        "normalize_values": True,
        "normalize_rewards": False,
        "rollout_steps": 32,
        "minibatch_size": 128,
    }
    trial = Trial(TEAMS[name], partial(Roles, (0, 0), secret=100), **settings, **FAST)
    trial.run(20)
    got, agent = trial.collector.collect().rows, trial.agent
    values, _ = agent.critic.over_round(got, {"features": agent.policy.encoder(got)})
    sides = [values[(got["state"][..., 0] == side) & got["first"]].mean().item() for side in (-1, 1)]
    assert sides == pytest.approx(wanted, abs=20)
    assert agent.critic.moments.mean.item() == pytest.approx(200, abs=10)


@pytest.mark.parametrize(("make", "env"), [(TEAMS["mappo-gru"], Shifts), (RECURRENT, Recall)])
def test_sequences_are_judged_as_they_were_acted(make, env):
    """Episodes start inside sequences and sequences inside episodes, also across rounds."""
    trial = Trial(make, env, normalize_observations=False, normalize_values=False, gae_lambda=0.0)
    agent = trial.agent
    agent.policy.memory.head.weights[0].data.mul_(300)
    for _ in range(3):
        batch, _ = agent.advantages(trial.collector.collect().rows, agent.policy, agent.critic)
        valid = batch["valid"].bool()
        log_probs, _ = agent.policy.log_prob_and_entropy(batch["features"], batch["actions"], batch)
        torch.testing.assert_close(log_probs[valid], batch["log_probs"][valid])
        torch.testing.assert_close(
            agent.critic(batch)[valid], (batch["returns"] - batch["advantages"])[valid]
        )
    assert len(log_probs[valid].unique()) > 3


def test_memory_starts_empty_in_each_episode_and_for_each_who_joins():
    trial = Trial(TEAMS["mappo-gru"], Shifts, rollout_steps=4, normalize_observations=False)
    agent, values, carries = trial.agent, [], []
    for _ in range(3):
        got = trial.collector.collect().rows
        inputs = {"features": agent.policy.encoder(got), "starts": fresh_starts(got)}
        with torch.no_grad():
            values.append(agent.critic.over_round(got, inputs)[0][:-1])
        carries.append(got["carry.actor"][1:])
    for series in (torch.cat(values), torch.cat(carries)):  # An episode has five rows, and all are alike.
        torch.testing.assert_close(series[:5], series[5:10])
    late = torch.cat(carries)[:, 0, 2]
    assert not late[0].any()
    assert late[1].any()


@pytest.mark.parametrize(("name", "remembers"), [("ppo-gru", True), ("ppo", False)])
def test_only_memory_recalls_a_cue(name, remembers):
    trial = Trial(SOLO[name], Recall, rollout_steps=32, minibatch_size=64, **FAST)
    trial.run(15)
    policy, answers = SavedPolicy(trial.agent.policy, trial.spec, 0), []
    for cue in (-1, 1):
        policy.reset()
        answers.append([policy(np.float32([seen])) for seen in (cue, 0, 0, 0)][-1])
    assert (answers == [0, 1]) == remembers


@pytest.mark.parametrize(
    ("name", "counts"), [("ppo", [300]), ("ppo-gru", [7, 3]), ("a2c", [4]), ("dqn", [300]), ("d3qn", [4])]
)
def test_a_masked_action_is_never_taken(name, counts):
    trial = Trial(
        SOLO[name], lambda: WithActionMask(Legal(counts, by_method=name == "a2c")), action_masks=True
    )
    assert all(value.isfinite() for value in trial.run(6).values())  # The env has asserted each action.


MASKED = EnvSpec(spaces.Dict(action_mask=spaces.MultiBinary(3), observation=UNIT), spaces.Discrete(3))


def masked(mask, count=1):
    fields = {"observation['action_mask']": torch.tensor(mask), "observation['observation']": torch.zeros(1)}
    return {name: field.expand(count, 1, -1) for name, field in fields.items()}


@pytest.mark.parametrize(("mask", "wanted"), [([1, 0, 1], [0.2, 0, 0.8]), ([0, 0, 0], [0.1, 0.5, 0.4])])
def test_masked_probabilities_and_the_mask_that_allows_nothing(mask, wanted):
    policy = PPO(MASKED, LINEAR, action_masks=True).policy
    fill(policy.actor, [0.0] * 12, np.log(np.float32([1, 5, 4])))
    step = masked(mask, 3)
    log_probs, entropies = policy.log_prob_and_entropy(
        policy.encoder(step), torch.arange(3).view(3, 1, 1), step
    )
    assert log_probs.exp().flatten().tolist() == pytest.approx(wanted)
    assert entropies[0].item() == pytest.approx(stats.entropy(wanted))
    actions, _ = policy.act(masked(mask, 4000), {}, policy.noise((4000, 1), torch.Generator()))
    assert (actions.flatten().bincount() / 4000).tolist() == pytest.approx(wanted, abs=0.03)


@pytest.mark.parametrize("double", [False, True])
def test_dqn_explores_and_bootstraps_among_allowed_actions(double):
    agent, one = DQN(MASKED, LINEAR, double=double, action_masks=True), torch.ones(1, 1)
    for net in (agent.policy.q, agent.target.net):
        fill(net, [0.0] * 12, [1.0, 9, 3])
    actions, _ = agent.policy.act(
        masked([1, 0, 1], 4000), {}, agent.policy.noise((4000, 1), torch.Generator())
    )
    assert (actions.flatten().bincount() / 4000).tolist() == pytest.approx([0.5, 0, 0.5], abs=0.03)
    batch = Transitions(masked([1, 1, 1]), torch.zeros(1, 1, 1).long(), one, one / 2, masked([1, 0, 1]), one)
    assert agent.update(batch)[0].item() == 1 + 3 / 2 - 1


def test_masks_from_the_command_line(capsys):
    legal = ("env=gym", "env.id=tests.team_probes:Legal-v0", "total_steps=60")
    assert (
        train("on", *SMALL["ppo"], *legal, "env.action_mask=true", "check_env=true")["status"] == "finished"
    )
    assert "AssertionError" in refusal(train, "off", *SMALL["ppo"], *legal)
    assert "env.action_mask=true uses it" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", slow("dqn")])
def test_a_cnn_finds_an_image_inside_a_dict(agent):
    spot = ("env=gym", "env.id=tests.team_probes:Spot-v0", "net=cnn_small", "net.convolutions=[[8,2,2]]")
    pace = ("agent.rollout_steps=32", "agent.learning_rate=5e-3", "total_steps=2500")
    own = ("agent.epochs=4",) if agent == "ppo" else ("agent.learning_starts=100", "agent.replay_ratio=0.15")
    train("run", f"agent={agent}", *spot, *pace, *own)
    policy, env = rl.load_policy("run"), Spot()
    assert sum(env.step(policy(env.reset(seed=seed)[0]))[1] for seed in range(50)) >= 45
    assert any("towers" in name for name in policy.module.state_dict())


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((5, 6), lambda x: x[:, None]),
        ((2, 5, 6), lambda x: x),
        ((7, 4, 4), lambda x: x),
        ((4, 4, 7), lambda x: x.permute(0, 3, 1, 2)),
        ((5, 6, 3), lambda x: x.permute(0, 3, 1, 2)),
        ((2, 5, 6, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
    ],
)
def test_images_reach_the_convolutions_the_right_way_up(shape, to_channels_first):
    images, others = torch.rand(4, *shape), torch.rand(4, 3)
    inputs = torch.cat([others[:, :2], images.flatten(1), others[:, 2:]], 1)
    net = CNN(inputs.shape[1], 2, copies=2, images=[Image(2, shape)], convolutions=[[3, 2, 1]], hidden=[])
    seen = net.towers[1][0].layers(to_channels_first(images)).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(net(inputs)[1], net.mlps[1](torch.cat([seen, others], 1)))


@pytest.mark.slow
def test_sac_takes_a_cnn_and_rewards_are_clipped_only_for_learning():
    train("sac", *SMALL["sac"], *probe("Sampler", observations="dict"), "net=cnn_small", "total_steps=80")
    assert np.isfinite(rows("sac", "learn/critic_loss")[-1]["learn/critic_loss"])
    train(
        "run",
        *SMALL["sac"],
        "clip_rewards=true",
        "agent.gamma=0",
        "agent.learning_rate=0.05",
        "total_steps=600",
        "log.every=100",
    )
    last = rows("run", "train/return")[-1]
    assert (last["learn/q"], last["train/return"] < -500) == (pytest.approx(-1, abs=0.2), True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("net=cnn",), "needs images"),
        ((*probe("Sampler", observations="image"), "net=cnn"), "net=cnn_small"),
        (("agent.memory=8", "agent.sequence_length=7"), "must divide agent.rollout_steps"),
        (("env=gym", "env.id=CartPole-v1", "env.action_mask=true"), "neither info"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    assert message in refusal(train, "run", *overrides)


def test_a_team_reward_is_the_mean_of_those_who_acted_and_stays_out_of_the_logs():
    class Seen(rl.Callback):
        def on_round(self, run):
            seen.append(run.buffer.rollout["rewards"][1:5, 0].tolist())

    seen, overrides = [], merged(*QUICK, *SMALL["ippo"], "total_steps=9", "team_reward=0.5")
    result = rl.fit(*overrides, callbacks=[Seen()])
    assert seen == [[[1.25, 1.75, 0], [1.5, 2, 2.5], [0, 2.25, 2.75], [0, 0, 3]]]
    assert rows(result.folder, "train/return")[0]["train/return/late"] == 9
    assert "the env has one agent" in refusal(train, "run", *SMALL["ppo"], "team_reward=1")


def test_a_stochastic_evaluation_samples_and_depends_on_no_number_of_envs():
    overrides = *SMALL["ippo"], *team_probe("Roles"), "total_steps=1", "eval.episodes=60"
    first, second = (train(str(n), *overrides, "eval.stochastic=true", f"eval.num_envs={n}") for n in (7, 30))
    assert first["eval_return"] == second["eval_return"] == pytest.approx(0.5, abs=0.2)
    assert rows("7", "eval/return")[0]["eval/return_std"] > 0.2  # A deterministic policy has none here.


class HiddenCoin(gymnasium.Env):
    """No policy can guess it more than half the time. It is drawn as a policy's noise is."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.generator = torch.Generator().manual_seed(seed)
        self.coin = int(torch.rand(2, generator=self.generator).argmax())
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.coin), True, False, {}


def test_a_stochastic_evaluation_shares_no_draws_with_the_env():
    overrides = merged(*QUICK, *SMALL["ppo"], "total_steps=1", "eval.episodes=200", "eval.stochastic=true")
    assert rl.fit(*overrides, env=HiddenCoin).summary["eval_return"] == pytest.approx(0.5, abs=0.12)
