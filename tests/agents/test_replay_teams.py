"""Teams and memory from replay, on envs whose answers are known."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.agents.dqn import DQN
from rl.agents.maddpg import MADDPG
from rl.agents.qmix import QMIX
from rl.agents.vdn import VDN
from rl.buffers.prioritized import PrioritizedBuffer
from rl.compile.accelerator import Accelerator
from rl.core.errors import ConfigError
from rl.envs.two_step import TwoStepGame
from rl.nets import MLP
from rl.nets.recurrent import Recurrent, memory_in
from rl.nets.teams import Mixer
from rl.ops.windows import transitions
from rl.runs.saved_policy import SavedPolicy
from rl.training.collector import Collector
from rl.vec.external import ExternalEnvs
from tests.agents.test_teams_and_memory import separately
from tests.agents.test_updates import LINEAR, fill
from tests.commands import MEMORY, QUICK, SMALL, merged, refusal, rows, run_here, slow, team_probe, train
from tests.probes import Clock
from tests.rollouts import AGENTS, CPU, RECENT, Trial
from tests.team_probes import Motley, Recall, Roles, Shifts

_REPLAY = {"rollout_steps": 8, "learning_starts": 0, "batch_size": 32, "replay_ratio": 0.25}
_GRU = {"memory": 8, "sequence_length": 3, "burn_in": 2}
_MIXED = {"target_period": 5, "sequence_length": 2, "loss": "mse", "double": True, **_REPLAY}
TEAMS = {
    "iql": AGENTS["dqn"],
    "iql-gru": partial(AGENTS["d3qn"], n_step=2, **_GRU),
    "iql-apart": separately(partial(AGENTS["dqn"], **_GRU)),
    "rainbow-gru": partial(RECENT["rainbow"], **_GRU),
    "vdn": partial(VDN, **_MIXED),
    "qmix": partial(QMIX, **_MIXED),
    "qmix-gru-apart": partial(QMIX, share_parameters=False, n_step=3, td_lambda=0.5, **_MIXED | _GRU),
    "maddpg": partial(MADDPG, tau=0.2, **_REPLAY),
    "maddpg-apart": partial(MADDPG, share_parameters=False, critics=2, n_step=2, tau=0.2, **_REPLAY),
}
FAST = {"learning_rate": 0.02, "learning_rate_schedule": "linear"}
IDLE = {"learning_starts": 10**6}


@pytest.mark.parametrize("name", TEAMS)
def test_junk_in_an_absent_agents_slot_changes_nothing(name):
    states = []
    for junk in (False, True):
        trial = Trial(TEAMS[name], Shifts, PrioritizedBuffer, normalize_observations=True)
        for _ in range(2):
            got = trial.collector.collect().rows
            if junk:
                absent, idle = ~got["alive"] & ~got["truncated"], ~got["alive"]
                got["observation"][absent], got["actions"][idle] = 77, 1 - got["actions"][idle]
                got["rewards"][1:][idle[:-1]] = 77
            trial.learn(got)
        states.append(trial.agent.state_dict() | {"priorities": trial.buffer.trees.leaves()})
    assert any(value.any() for name, value in states[0].items() if name.endswith("optimizer.squares"))
    # After a termination Rainbow sums a next distribution to 1, which rounds in its own way.
    torch.testing.assert_close(*states, rtol=0, atol=1e-5 * ("rainbow" in name))


def shifts(make, **settings):
    """An agent with linear networks, and a window that holds one whole episode of `Shifts`."""
    trial = Trial(make, Shifts, net=LINEAR, num_envs=1, gamma=0.5, agent_id=False, **settings, **IDLE)
    trial.run(1)
    return trial.agent, lambda time: trial.buffer.ring.gather(torch.tensor([time]), torch.ones(1, 1))


@pytest.mark.parametrize(
    ("n_step", "wanted"),
    [
        (1, [19, 24.5, 5 / 3 + 32.5, 22.5]),
        (3, [1 + (2 + (5 / 3 + 32.5) / 2) / 2, 2 + (5 / 3 + 32.5) / 2, 5 / 3 + 32.5, 22.5]),
    ],
)
def test_vdn_sums_over_those_who_are_there_and_bootstraps_those_who_were_cut_off(n_step, wanted):
    agent, window = shifts(TEAMS["vdn"], sequence_length=4, n_step=n_step, double=False)
    fill(agent.policy.q, [2.0, 2])
    fill(agent.target.net, [1.0, 0])
    values, targets = agent.values_and_targets(window(0))
    # They see (1, 2, -), (11, 12, 13), (-, 22, 23), (-, 32 and cut off, 33), (-, -, 43 and cut off).
    assert values.flatten().tolist() == [6, 72, 90, 66]
    assert targets.flatten().tolist() == pytest.approx(wanted)


def test_qmix_mixes_with_each_rows_own_state():
    agent, window = shifts(TEAMS["qmix"], sequence_length=4)
    seen = {}
    for name, mixer in (("own", agent.mixer), ("target", agent.target_mixer)):
        mixer.register_forward_hook(lambda _, inputs, __, name=name: seen.update({name: inputs}))
    agent.values_and_targets(window(0))
    assert [seen[name][1][..., 0].flatten().tolist() for name in seen] == [[1, 2, 3, 4], [0, 1, 2, 3]]
    assert (seen["own"][0][:, 0] != 0).tolist() == [[1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert (seen["target"][0][:, 0] != 0).tolist() == [[1, 1, 1], [0, 1, 1], [0, 1, 1], [0, 0, 1]]


def test_the_mixer_by_hand_and_it_never_falls_as_a_utility_rises():
    mixer = Mixer(1, 2, 1, 1)
    for net, biases in (
        (mixer.first, [-2.0, 3]),
        (mixer.first_bias, [-9.0]),
        (mixer.second, [-4.0]),
        (mixer.second_bias, [5.0]),
    ):
        net.weights[-1].data.zero_()
        net.biases[-1].data.copy_(torch.tensor(biases))
    values = mixer(torch.tensor([[1.0, 2], [3, 2]]), torch.ones(2, 1, 1))
    assert values.flatten().tolist() == pytest.approx([4 * (np.exp(-1) - 1) + 5, 17])
    utilities = torch.randn(99, 3, requires_grad=True)
    Mixer(4, 3, 8, 8)(utilities, torch.randn(99, 1, 4)).sum().backward()
    assert (utilities.grad >= 0).all()


def test_maddpg_by_hand():
    agent, window = shifts(TEAMS["maddpg"], output_penalty=0.0)
    # The inputs: the own observation, the state (t, -t), and each agent's one-hot action.
    fill(agent.critics, [1.0, 100, 0, 0, 0, 0, 0, 0, 0])
    fill(agent.target_critics.net, [1.0, 100, 0, 1000, 1000, 0, 2000, 4000, 0])
    fill(agent.target_actor.net, [0.0, 9])
    batch = window(1)  # From (11, 12, 13) to (terminated, 22, 23), and the targets choose 1.
    errors = np.array([1 - 111, 2 + 0.5 * 2222 - 112, 3 + 0.5 * 2223 - 113])
    loss, _ = agent.critic_loss(batch, agent.noise(batch.actions))
    assert loss.item() == pytest.approx(np.mean(errors**2))

    fill(agent.critics, [0.0, 0, 0, 0, 1, 0, 10, 0, 100])
    fill(agent.policy.actor, [0.0, 9])
    batch.actions.zero_()  # So each critic sees only its own agent's new choice.
    assert agent.actor_loss(batch, agent.noise(batch.actions))[0].item() == pytest.approx(-111 / 3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "wanted"), [("qmix", 8), ("vdn", 7)])
def test_the_two_step_game_ends_as_published(name, wanted):
    trial = Trial(TEAMS[name], TwoStepGame, final_epsilon=1.0, batch_size=64, **FAST)
    trial.run(60)
    policy, env = SavedPolicy(trial.agent.policy, trial.spec, 0), TwoStepGame()
    assert env.step(policy(env.step(policy(env.reset()[0]))[0]))[1]["first"] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", TEAMS)
def test_agents_find_their_roles(name):
    trial = Trial(TEAMS[name], Roles, **FAST)
    trial.run(30)
    assert SavedPolicy(trial.agent.policy, trial.spec, 0)(Roles().reset()[0]) == {0: 0, 1: 1}


@pytest.mark.slow
def test_maddpg_finds_continuous_roles():
    class Aiming(Roles):
        def __init__(self):
            super().__init__()
            self.action_spaces = {0: spaces.Box(0, 4, (1,)), 1: spaces.Box(-4, 0, (2,))}

        def step(self, actions):
            paid = {0: -abs(actions[1][1] + actions[0][0]), 1: -abs(actions[1][1] + 3)}
            return {}, paid, *super().step(dict.fromkeys(actions, 0))[2:]

    net = partial(MLP, hidden=[64, 64], activation="relu")
    trial = Trial(
        TEAMS["maddpg-apart"], Aiming, net=net, exploration_noise=0.5, **FAST | {"learning_rate": 0.005}
    )
    trial.run(60)
    actions = SavedPolicy(trial.agent.policy, trial.spec, 0)(Aiming().reset()[0])
    assert [actions[0][0], actions[1][1]] == pytest.approx([3, -3], abs=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEAMS)
@pytest.mark.parametrize("generated", [False, True])
def test_compiled_it_trains_as_eager_does_and_obeys_masks(name, generated, request):
    if not generated:
        request.getfixturevalue("trace_only")
    env, results = (
        partial(Motley, actions=(spaces.Discrete(3), spaces.Discrete(5, start=2)), masks="info"),
        [],
    )
    for wrap in (Accelerator(), Accelerator(compiles=True)):
        results.append(
            (Trial(TEAMS[name], env, wrap=wrap, learning_rate=1e-5, replay_ratio=0.05).run(2), torch.rand(1))
        )
    assert not [history["eager"] for history in wrap.histories.values() if history["eager"]]
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


def test_the_memory_is_torchs_gru():
    ours, cell, inputs, carry = (
        Recurrent(LINEAR, 2, 1, 5),
        nn.GRUCell(5, 5),
        torch.randn(7, 2),
        torch.randn(7, 5),
    )
    for layer, part in ((ours.from_inputs, "ih"), (ours.from_carry, "hh")):
        getattr(cell, f"weight_{part}").data, getattr(cell, f"bias_{part}").data = (
            layer.weights[0].T,
            layer.biases[0],
        )
    torch.testing.assert_close(ours.step(ours.gates(inputs), carry), cell(ours.body(inputs), carry))


@pytest.mark.parametrize("env", [Shifts, partial(Clock, 7, actions="discrete")])
def test_a_replayed_memory_is_the_one_that_acted_and_the_burn_in_has_no_gradient(env):
    trial = Trial(TEAMS["iql-gru"], env, batch_size=200, **IDLE)
    trial.run(80)  # Past a wrap.
    windows = trial.buffer.ring.gather(torch.arange(trial.buffer.ring.size), torch.ones(1, 1))
    fields = windows.observations
    stored, valid = fields["carry.q"][3:].clone(), (windows.valid & windows.valid.roll(-1, 0))[2:-1]
    fields["carry.q"][1:] = torch.nan
    fields["observation"].requires_grad_()
    memory = trial.agent.remembered(windows).observations["memory"][:-1]
    assert valid.any()
    torch.testing.assert_close(memory[valid], stored[valid])
    memory[-1].sum().backward()
    assert fields["observation"].grad.flatten(1).any(1).tolist() == [False] * 2 + [True] * 4 + [False]


def test_a_time_out_within_a_step_bootstraps_from_the_memory_of_its_own_episode():
    def make(num_envs):
        clocks = [partial(Clock, 3, "truncated", "discrete")] * num_envs
        return gymnasium.vector.SyncVectorEnv(clocks, autoreset_mode="SameStep")

    trial = Trial(TEAMS["iql-gru"], partial(Clock, 3, "truncated", "discrete"), n_step=1, **IDLE)
    envs = ExternalEnvs(make, CPU, 4)
    trial.buffer, trial.collector = (
        type(trial.buffer)(envs.spec, trial.agent.needs, CPU, 0, 99),
        Collector(envs, CPU, 0),
    )
    trial.collector.start(trial.agent.policy, 8, Accelerator(), None)
    trial.run(2)
    batch = transitions(trial.agent.remembered(trial.buffer.sample()[0]), 1, 1.0)
    memory, carry = memory_in(trial.agent.policy), torch.zeros(1, 8)
    states = torch.cat(
        [carry := memory.step(memory.gates(torch.full((1, 1), float(t))), carry) for t in range(4)]
    )
    times = batch.next_observations["observation"].flatten().long()
    assert set(times.tolist()) == {1, 2, 3}
    for name in ("memory", "memory.target"):
        torch.testing.assert_close(batch.next_observations[name][:, 0], states[times])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "qrdqn", "rainbow"])
def test_memory_recalls(name):
    trial = Trial((AGENTS | RECENT)[name], Recall, n_step=2, **_GRU | {"sequence_length": 4}, **FAST)
    trial.run(40)
    assert trial.last_rewards(Recall(), steps=4) == [1] * 6


def test_a_loss_that_passes_the_memory_by_is_refused():
    class Own(DQN):
        def loss(self, batch):
            return self.policy.q(self.policy.encoder(batch.observations)).mean(), {}

    with pytest.raises(ConfigError, match=r"self\.features\(observations\)"):
        Trial(partial(Own, memory=1, **_REPLAY), Recall).run(1)


@pytest.mark.parametrize("kind", [DQN, VDN])
def test_a_loss_that_changes_what_the_memory_has_read_is_refused(kind):
    class Own(kind):
        def loss(self, batch):
            changed = batch.observations | {"observation": batch.observations["observation"] + 1}
            return super().loss(batch._replace(observations=changed))

    with pytest.raises(ConfigError, match=r"remembered\(windows\)"):
        Trial(partial(Own, **_GRU, **_REPLAY), Shifts).run(1)


def test_a_mixer_that_drops_the_agent_axis_is_refused():
    class Own(VDN):
        def mix(self, utilities, observations, for_target=False):
            return utilities.sum(-1)

    with pytest.raises(ConfigError, match=r"shape \[32, 32, 1\], not \[32, 32\]"):
        Trial(partial(Own, sequence_length=32, **_REPLAY), Shifts).run(1)


def test_rainbows_target_memory_is_noisy():
    trial = Trial(TEAMS["rainbow-gru"], Shifts, **IDLE)
    trial.run(1)
    windows, _ = trial.buffer.sample()
    assert not torch.equal(*(trial.agent.remembered(windows).observations["memory.target"] for _ in range(2)))


def test_a_class_must_take_every_key_of_the_shipped_file():
    class Old(DQN):
        def __init__(
            self, spec, net, double, dueling, loss, target_period, tau, final_epsilon, exploration_fraction,
            rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma, learning_rate,
            learning_rate_schedule, max_grad_norm, normalize_observations, action_masks,
        ):  # fmt: skip
            super().__init__(spec, net)

    overrides = merged(*QUICK, *SMALL["dqn"], "total_steps=9")
    with pytest.raises(ConfigError, match=r"agent\.agent_id"):
        rl.fit(*overrides, agent=Old)


@pytest.mark.parametrize("agent", ["qmix", slow("vdn"), slow("maddpg"), slow("dqn")])
def test_a_saved_policy_scores_as_the_run_did(agent, capsys):
    own = MEMORY * (agent != "maddpg")
    result = train("run", *SMALL[agent], *team_probe("Roles"), *own, "total_steps=200", "eval.num_envs=1")
    assert rows("run", "learn/critic_loss")
    assert rl.load_policy("run")(Roles().reset()[0]).keys() == {0, 1}
    run_here("rl.evaluate", "run")
    assert f"{result['eval_return']:.1f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("agent=qmix", "env=cartpole"), "agent qmix needs a team"),
        (("agent=maddpg", "env=pendulum"), "agent maddpg needs a team"),
        slow(("agent=vdn", *team_probe("Motley", actions="[unit,unit]")), "needs Discrete actions"),
        slow(("agent=maddpg", *team_probe("Motley", actions="[unit,discrete]")), "mixed kinds of action"),
        slow(("agent=vdn", "env=two_step", "+net.normalization=batch"), "batch normalisation"),
        slow(
            ("agent=dqn", "env=cartpole", "tuned=none", "agent.memory=4", "buffer.capacity=70"),
            "a window of 21 rows",
        ),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(overrides, words):
    assert words in refusal(train, "run", *overrides)
