"""Each agent's actor and critic depend on their own entries, and on no others.

Most tests train twice, on envs that differ in one entry, and compare the bits.
"""

from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl.agents.critic import features
from rl.compile.accelerator import Accelerator
from rl.core.errors import ConfigError
from rl.core.roles import with_agents_roles
from rl.core.spec import EnvSpec
from rl.nets import MLP, Transformer
from rl.nets.preprocessor import Preprocessor
from tests.agents.test_replay_teams import TEAMS as REPLAY_TEAMS
from tests.agents.test_teams_and_memory import separately
from tests.commands import slow
from tests.probes import UNIT
from tests.role_probes import OBSERVATIONS, SecretiveTeam, secretive
from tests.rollouts import AGENTS, RECENT, RECURRENT, TEAMS, Trial

_CHOOSING = partial(secretive, actions="discrete")
_ATTENTION = partial(Transformer, window=2)
CASES = {
    **{name: (AGENTS[name], secretive) for name in ("ppo", "a2c", "sac", "td3", "ddpg")},
    **{name: (RECENT[name], secretive) for name in ("crossq", "tqc", "droq", "td7", "flashsac")},
    "discrete_sac": (RECENT["discrete_sac"], _CHOOSING),
    "ppo-gru": (RECURRENT, _CHOOSING),
    "sac-gru": (partial(AGENTS["sac"], memory=4, sequence_length=2), secretive),
    "td3-transformer": (
        partial(AGENTS["td3"], memory=4, sequence_length=2, memory_net=_ATTENTION),
        secretive,
    ),
    **{name: (make, SecretiveTeam) for name, make in TEAMS.items()},
    "mappo-apart": (separately(TEAMS["mappo"]), SecretiveTeam),
    "maddpg": (REPLAY_TEAMS["maddpg"], SecretiveTeam),
    "maddpg-apart": (REPLAY_TEAMS["maddpg-apart"], partial(SecretiveTeam, actions="unit")),
}
EVERY = [name if name in ("ppo-gru", "sac", "td7") else slow(name) for name in CASES]
NET = partial(MLP, hidden=[8])


def trial_of(name, actor, critic, halved=None, without=None, **keys):
    make, env = CASES[name]
    keys = {"net": NET, "normalize_observations": True, "actor_keys": actor, "critic_keys": critic} | keys
    return Trial(make, partial(env, halved=halved, without=without), num_envs=2, **keys)


def played(trial):
    """All that the policy did in three rounds of training."""
    done = []
    for _ in range(3):
        rows = trial.collector.collect().rows
        done.append({n: f.clone() for n, f in rows.items() if n in ("actions", "log_probs", "carry.actor")})
        trial.learn(rows)
    return done


def tensors(module):
    return {name: value for name, value in module.state_dict().items() if torch.is_tensor(value)}


def critics(agent):
    found = {n: v for n, v in agent.named_parameters() if "critic" in n}
    assert found
    return found


def same(one, other):
    try:
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("name", EVERY)
def test_a_privileged_entry_changes_the_critic_and_no_action(name):
    """The actor's weights are frozen, as they learn from the critic. Its statistics and memory are live."""
    batch_norm = {"net": partial(NET, normalization="batch")} if name in ("ppo", "a2c", "sac", "td3") else {}

    def twins(actor):
        for halved in (None, "secret"):
            trial = trial_of(name, actor, ["own", "secret"], halved, **batch_norm)
            trial.agent.policy.requires_grad_(False)
            yield played(trial), tensors(trial.agent.policy), critics(trial.agent)

    (actions, policy, critic), (other_actions, other_policy, other_critic) = twins(["own"])
    assert same(actions, other_actions) and same(policy, other_policy)
    assert not same(critic, other_critic)
    if name in ("ppo-gru", "sac"):  # The comparison does show an actor that sees the entry.
        assert not same(*(actions for actions, _, _ in twins(None)))


@pytest.mark.parametrize("name", EVERY)
def test_a_trained_policy_acts_without_the_privileged_entry(name):
    trial = trial_of(name, ["own"], None)
    trial.run(2)
    rows, policy = trial.collector.collect().rows, trial.agent.policy.eval()
    hidden = {n: f for n, f in rows.items() if "secret" not in n}
    assert len(hidden) < len(rows)

    def acted(fields):
        shape, generator = tuple(rows["first"].shape[1:]), torch.Generator().manual_seed(0)
        carry, done = policy.initial_carry(shape), []
        for time in range(len(rows["first"])):
            noise = policy.noise(shape, generator) if time % 2 else None
            _, actions, carry = policy.advance({n: f[time] for n, f in fields.items()}, carry, noise)
            done.append((actions, carry))
        return done

    assert same(acted(rows), acted(hidden))


class Deaf(nn.Module):
    """A network that ignores its inputs."""

    def __init__(self, inputs, outputs, **_):
        super().__init__()
        self.outputs = nn.Parameter(torch.randn(outputs))

    def forward(self, inputs):
        return self.outputs.expand(*inputs.shape[:-1], -1)


@pytest.mark.parametrize("name", EVERY)
def test_a_critic_gets_none_of_the_actors_entries(name):
    """With a deaf actor, `own` could reach the weights only through a value, a target or a bootstrap."""
    ends = []
    for halved in (None, "own"):
        trial = trial_of(name, ["own"], ["secret"], halved, net=Deaf, critic_net=NET)
        trial.run(3)
        deaf = [module.outputs for module in trial.agent.modules() if isinstance(module, Deaf)]
        ends.append((deaf, critics(trial.agent)))
    assert same(*ends)


@pytest.mark.parametrize("name", EVERY)
def test_an_entry_without_a_role_might_as_well_not_be_there(name):
    ends = []
    for keys, without in ((["own"], None), (None, "secret")):
        trial = trial_of(name, keys, keys, without=without)
        trial.run(2)
        ends.append(tensors(trial.agent))
    assert same(*ends)


@pytest.mark.parametrize("name", [slow(name) for name in CASES])
def test_compiled_roles_learn_as_eager_ones_do(name, trace_only):
    results = []
    for wrap in (Accelerator(), Accelerator(compiles=True)):
        trial = trial_of(name, ["own"], ["secret", "own"], wrap=wrap, learning_rate=1e-5)
        results.append(trial.run(3))
    assert wrap.histories and not [own["eager"] for own in wrap.histories.values() if own["eager"]]
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


def test_entries_are_joined_in_the_order_given():
    spec = with_agents_roles(EnvSpec(OBSERVATIONS["nested"], UNIT), ["own.mode", "own.arm"], ["own"])
    step = {
        "observation['own']['arm']": torch.tensor([[3.0, 4.0, 5.0]]),
        "observation['own']['mode']": torch.tensor([1]),
    }
    assert Preprocessor(spec, False)(step).tolist() == [[0, 1, 0, 3, 4, 5]]
    assert Preprocessor(spec, False, critic=True)(step).tolist() == [[3, 4, 5, 0, 1, 0]]


def test_an_on_policy_batch_has_each_roles_features():
    trial = trial_of("ppo", ["own"], ["secret", "own"], normalize_observations=False)
    rows, agent = trial.collector.collect().rows, trial.agent
    batch, _ = agent.advantages(rows, agent.policy, agent.critic)
    real = batch["valid"].bool()
    own, secret = (rows[f"observation[{key!r}]"][:-1].flatten(0, 2)[real] for key in ("own", "secret"))
    assert same(features(batch)[real], own)
    assert same(batch["critic_features"][real], torch.cat([secret, own], -1))


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        (OBSERVATIONS["vectors"], ["mine"], "has mine, which is no entry. The observation has own, secret"),
        (OBSERVATIONS["vectors"], [], "a list of one or more"),
        (OBSERVATIONS["vectors"], "own", "a list of one or more"),
        (OBSERVATIONS["vectors"], ["own", "own"], "has own twice"),
        (OBSERVATIONS["nested"], ["own", "own.arm"], "has own.arm twice"),
        (UNIT, ["own"], "picks entries of a Dict"),
        (spaces.Tuple([UNIT]), ["0"], "picks entries of a Dict"),
    ],
)
@pytest.mark.parametrize("role", ["actor_keys", "critic_keys"])
def test_bad_keys_are_refused_by_name(space, keys, message, role):
    with pytest.raises(ConfigError, match=f"agent.{role} .*{message}"):
        AGENTS["sac"](EnvSpec(space, UNIT), NET, **{role: keys})
