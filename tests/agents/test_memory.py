"""Each memory, alone and in each kind of agent: learning sees what acting saw."""

from functools import partial

import gymnasium
import pytest
import torch
from torch import nn
from torch.nn.functional import layer_norm

from rl.agents.qmix import QMIX
from rl.agents.sac import SAC, SquashedGaussianPolicy
from rl.buffers.prioritized import PrioritizedBuffer
from rl.compile.accelerator import Accelerator
from rl.core.errors import ConfigError
from rl.nets import GRU, LSTM, MLP, Memory, Transformer
from rl.nets.memory import build_memory
from rl.training.collector import Collector
from rl.vec.external import ExternalEnvs
from tests.commands import slow
from tests.probes import Clock
from tests.rollouts import AGENTS, CPU, RECENT, TEAMS, Trial
from tests.team_probes import Recall, Shifts


class Leaky(Memory):
    """As a user writes one: only `forward`, and a carry of another size than the outputs."""

    def __init__(self, size):
        super().__init__(size, carry_size=3)
        self.write, self.read = nn.Linear(size, 3), nn.Linear(3, size)

    def forward(self, inputs, carry):
        carry = 0.8 * carry + self.write(inputs).tanh()
        return self.read(carry), carry


NETS = {
    "gru": None,
    "lstm": LSTM,
    "transformer": partial(Transformer, window=3, layers=2, heads=2),
    "own": Leaky,
}
IDLE = {"learning_starts": 10**6, "memory": 6, "sequence_length": 3, "burn_in": 2}


def stepwise(memory, inputs):
    carry, outputs = torch.zeros(inputs.shape[1], memory.carry_size), []
    for now in inputs:
        output, carry = memory(now, carry)
        outputs.append(output)
    return torch.stack(outputs)


@pytest.mark.parametrize(("ours", "theirs"), [(GRU, nn.GRU), (LSTM, nn.LSTM)])
def test_the_cells_are_torchs(ours, theirs):
    ours, theirs, inputs = ours(5), theirs(5, 5), torch.randn(6, 2, 5)
    ours.load_state_dict({name.removesuffix("_l0"): value for name, value in theirs.state_dict().items()})
    torch.testing.assert_close(stepwise(ours, inputs), theirs(inputs)[0])


def test_the_transformer_is_torchs_with_a_banded_mask():
    size, heads, window, length = 6, 2, 3, 8
    ours, inputs = Transformer(size, window, 1, heads), torch.randn(length, 1, size)
    theirs = nn.TransformerEncoderLayer(size, heads, 2 * size, 0.0, norm_first=True)
    layer, attention = ours.layers[0], theirs.self_attn
    queries, keys, values = attention.in_proj_weight.detach().view(3, heads, -1, size)
    outputs = attention.out_proj.weight.detach().T.view(heads, -1, size)
    with torch.no_grad():
        layer.age_bias.normal_()
        layer.queries.weights[0].copy_(torch.cat(list(queries.mT @ keys), 1) * heads**0.5)
        layer.outputs.weights[0].copy_((values.mT @ outputs).flatten(0, 1))
        layer.queries.biases[0].zero_(), layer.outputs.biases[0].zero_()
        for depth, linear in enumerate((theirs.linear1, theirs.linear2)):
            layer.mlp.weights[depth].copy_(linear.weight.T), layer.mlp.biases[depth].copy_(linear.bias)
    mask = torch.full((heads, length, length), -torch.inf)
    for time in range(length):
        for age in range(min(time, window) + 1):
            mask[:, time, time - age] = layer.age_bias.detach()[:, age]
    wanted = layer_norm(theirs(inputs + ours.offset, mask), [size])
    torch.testing.assert_close(stepwise(ours, inputs), wanted)


@pytest.mark.parametrize("seed", range(4))
def test_a_transformer_learns_on_the_outputs_that_it_acted_on(seed):
    """For any sizes, starts and cut. The longest case takes more than one chunk."""
    torch.manual_seed(seed)
    window, layers, heads = (int(torch.randint(1, most, ())) for most in (9, 4, 4))
    memory, length = Transformer(5, window, layers, heads), 90 if seed == 0 else 20
    inputs, starts = torch.randn(length, 3, 5), torch.rand(length, 3) < 0.15
    cut = int(torch.randint(1, 12, ()))
    with torch.no_grad():
        wanted, acted = Memory.unroll(memory, inputs, torch.zeros(3, memory.carry_size), starts)
        first, carries = memory.unroll(inputs[:cut], acted[0], starts[:cut])
        torch.testing.assert_close(first, wanted[:cut])
        for carry in (carries[-1], acted[cut]):
            torch.testing.assert_close(memory.unroll(inputs[cut:], carry, starts[cut:])[0], wanted[cut:])


def test_a_transformer_reads_its_span_and_nothing_of_an_earlier_episode():
    memory, inputs = Transformer(5, window=2, layers=2), torch.randn(8, 2, 5, requires_grad=True)
    starts = torch.zeros(8, 2, dtype=torch.bool)
    starts[5, 1] = True
    outputs, _ = memory.unroll(inputs, torch.zeros(2, memory.carry_size), starts)
    outputs[-1, :, 0].sum().backward()
    assert memory.span == 4
    assert inputs.grad.any(-1).T.tolist() == [[False] * 3 + [True] * 5, [False] * 5 + [True] * 3]


@pytest.mark.parametrize("net", ["lstm", "transformer", "own"])
@pytest.mark.parametrize(("make", "env"), [(TEAMS["mappo"], Shifts), slow(AGENTS["a2c"], Recall)])
def test_on_policy_sequences_are_judged_as_they_were_acted(net, make, env):
    keys = {"normalize_values": False} if env is Shifts else {}
    keys |= {"memory": 6, "sequence_length": 4, "memory_net": NETS[net]}
    trial = Trial(make, env, normalize_observations=False, gae_lambda=0.0, **keys)
    agent = trial.agent
    agent.policy.memory.head.weights[0].data.mul_(100)
    for _ in range(2):
        batch, _ = agent.advantages(trial.collector.collect().rows, agent.policy, agent.critic)
        valid = batch["valid"].bool()
        log_probs, _ = agent.policy.log_prob_and_entropy(batch["features"], batch["actions"], batch)
        torch.testing.assert_close(log_probs[valid], batch["log_probs"][valid])
        values = batch["returns"] - batch["advantages"]
        torch.testing.assert_close(agent.critic(batch)[valid], values[valid])
    assert len(log_probs[valid].unique()) > 3
    assert batch["carry.actor"].shape[1] == batch["carry.critic"].shape[1] == 1


def same_step_trial(make, actions, **keys):
    """On clocks that time out after 5 steps, and reset within that step."""
    clock = partial(Clock, 5, "truncated", actions)
    trial = Trial(make, clock, **keys)
    vector = gymnasium.vector.SyncVectorEnv
    envs = ExternalEnvs(lambda num_envs: vector([clock] * num_envs, autoreset_mode="SameStep"), CPU, 4)
    trial.buffer = type(trial.buffer)(envs.spec, trial.agent.needs, CPU, 0, 2000)
    trial.collector = Collector(envs, CPU, 0)
    trial.collector.start(trial.agent.policy, 8, Accelerator(), None)
    return trial


@pytest.mark.parametrize("name", ["ppo", "a2c"])
def test_a_memory_head_has_relu_layers_in_the_actor_and_the_critic(name):
    agent = Trial(AGENTS[name], Clock, memory=6, sequence_length=4, memory_head=[5]).agent
    inputs, carry = torch.randn(3, 6), torch.randn(3, 6)
    for memory in (agent.policy.memory, agent.critic.memory):
        first, last = memory.head.weights
        assert first.shape == (6, 5)
        outputs, after = memory.step(inputs, carry)
        torch.testing.assert_close(outputs, (after @ first).relu() @ last)


@pytest.mark.parametrize("net", ["lstm", "transformer"])
def test_ppo_bootstraps_a_time_out_from_the_memory_of_its_own_episode(net):
    keys = {"memory": 6, "sequence_length": 8, "memory_net": NETS[net], "gamma": 0.5, "gae_lambda": 0.0}
    keys |= {"normalize_observations": False, "normalize_rewards": False}
    trial = same_step_trial(AGENTS["ppo"], "unit", **keys)
    critic = trial.agent.critic
    batch, _ = trial.agent.advantages(trial.collector.collect().rows, trial.agent.policy, critic)
    values = critic.memory.head(stepwise(critic.memory.cell, critic.net(torch.arange(6.0).view(6, 1, 1))))
    torch.testing.assert_close(batch["returns"][0], 1 + 0.5 * values.flatten()[[1, 2, 3, 4, 5, 1, 2, 3]])


@pytest.mark.parametrize("net", ["lstm", "transformer", "own"])
@pytest.mark.parametrize("apart", [False, slow(True)])
def test_a_q_networks_replayed_memory_is_the_one_that_acted(net, apart):
    make = partial(QMIX, share_parameters=False, rollout_steps=8) if apart else AGENTS["dqn"]
    trial = Trial(make, Shifts, memory_net=NETS[net], **IDLE)
    policy, rounds, acted = trial.agent.policy, [], []
    policy.q.head.register_forward_pre_hook(lambda _, inputs: acted.append(inputs[0]))
    for _ in range(2):
        rounds.append(trial.collector.collect().rows)
        trial.learn(rounds[-1])
    windows = trial.agent.remembered(trial.buffer.ring.gather(torch.arange(16 * 4), torch.ones(1, 1)))
    valid = windows.valid[0]
    assert valid.sum() > 50
    torch.testing.assert_close(windows.observations["memory"][0][valid], torch.cat(acted)[valid])
    assert ("extra.carry.q" in trial.buffer.ring.fields) == (net != "transformer")


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("same_step", [False, True])
def test_td3s_losses_get_the_memories_of_whole_histories(net, same_step):
    """Against each memory run by hand over one episode's observations and actions, up to its time-out."""
    keys = IDLE | {"memory_net": NETS[net], "burn_in": 4}
    if same_step:
        trial = same_step_trial(AGENTS["td3"], "unit", **keys)
    else:
        trial = Trial(AGENTS["td3"], partial(Clock, 5, "truncated"), **keys)
    agent = trial.agent
    for target in (agent.target_actor, agent.target_critics):
        target.net.embed.weights[0].data.mul_(2)
    rounds = [trial.collector.collect().rows for _ in range(2)]
    for rows in rounds:
        trial.learn(rows)
    first = 5 if same_step else 6  # The second episode's first row.
    actions = torch.cat([rows["actions"][:-1, 0] for rows in rounds])[first : first + 5]
    times = torch.arange(6.0).view(6, 1, 1)
    inputs = torch.cat([times, torch.cat([torch.zeros_like(actions[:1]), actions])], -1)

    batches = []

    def critic_loss(batch, noise):
        batches.append(batch)
        return type(agent).critic_loss(agent, batch, noise)

    agent.critic_loss = critic_loss
    nets = agent.policy.actor, agent.critics, agent.target_actor.net, agent.target_critics.net
    actor, critic, target_actor, target_critic = (stepwise(n.cell, n.embed(inputs)).detach() for n in nets)
    agent.learn_from(trial.buffer.ring.gather(torch.tensor([4 * (first + 2)]), torch.ones(1, 1)), 1)
    now, later = batches[0].observations, batches[0].next_observations
    for found, wanted in (
        (agent.policy.encoder(now), torch.cat([times, actor], -1)[2:5]),
        (agent.encoder_for_critics(now), torch.cat([times, critic], -1)[2:5]),
        (agent.policy.encoder(later), torch.cat([times, target_actor], -1)[3:]),
        (agent.encoder_for_critics(later), torch.cat([times, target_critic], -1)[3:]),
    ):
        torch.testing.assert_close(found, wanted)


def test_the_critics_memory_starts_at_the_oldest_row_with_the_action_before_it():
    trial = Trial(AGENTS["td3"], partial(Clock, 50), **IDLE)
    trial.buffer = type(trial.buffer)(trial.spec, trial.agent.needs, CPU, 0, 4 * 10)
    rounds = [trial.collector.collect().rows for _ in range(2)]
    for rows in rounds:
        trial.learn(rows)
    oldest, critics = int(trial.buffer.ring.rows_held[0]), trial.agent.critics
    assert oldest == 6
    inputs = torch.cat([torch.tensor([[6.0]]), rounds[0]["actions"][5, 0]], -1)
    windows = trial.agent.remembered(trial.buffer.ring.gather(torch.tensor([4 * oldest]), torch.ones(1, 1)))
    wanted = stepwise(critics.cell, critics.embed(inputs[None]))
    torch.testing.assert_close(windows.observations["memory.critic"][0], wanted)


@pytest.mark.parametrize("name", ["sac", "discrete_sac"])
def test_sacs_replayed_actor_is_the_one_that_acted(name):
    env = partial(Clock, 6, actions="unit" if name == "sac" else "discrete")
    trial, acted = Trial((AGENTS | RECENT)[name], env, memory_net=NETS["transformer"], **IDLE), []
    trial.agent.policy.actor.register_forward_pre_hook(lambda _, inputs: acted.append(inputs[0]))
    trial.run(2)
    windows = trial.agent.remembered(trial.buffer.ring.gather(torch.arange(16 * 4), torch.ones(1, 1)))
    torch.testing.assert_close(windows.observations["memory"][0], torch.cat(acted)[..., 1:])
    assert "extra.carry.actor" not in trial.buffer.ring.fields
    assert windows.observations["carry.action"].any()


@pytest.mark.parametrize("name", ["sac", slow("td3"), slow("tqc"), slow("droq")])
def test_each_loss_trains_its_own_memory_and_the_targets_follow(name):
    trial = Trial((AGENTS | RECENT)[name], partial(Clock, 6), PrioritizedBuffer, **IDLE)
    trial.run(2)
    agent, (windows, _) = trial.agent, trial.buffer.sample()
    noise = agent.noise(windows.actions[:3].flatten(0, 1))

    def weights():
        nets = agent.policy.actor, agent.critics, agent.target_critics.net
        return [net.cell.weight_hh.detach().clone() for net in nets]

    before = weights()
    priorities, _ = agent.update(windows, noise, False)
    assert priorities.shape == (32, 1)
    assert [torch.equal(*pair) for pair in zip(before, weights(), strict=True)] == [
        True,
        False,
        name != "droq",
    ]
    before, agent.critic_optimizer.learning_rate.value[...] = weights(), 0
    agent.update(windows, noise, True)
    actor, critic, target = weights()
    assert not torch.equal(actor, before[0])
    assert torch.equal(critic, before[1])
    torch.testing.assert_close(target, before[2].lerp(critic, 0.2))


class Answer(gymnasium.ActionWrapper):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(action[0] > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "net"),
    [
        ("sac", "gru"),
        ("sac", "transformer"),
        ("td3", "lstm"),
        ("discrete_sac", "own"),
        ("dqn", "transformer"),
    ],
)
def test_replay_agents_recall_a_cue(name, net):
    env = (lambda: Answer(Recall())) if name in ("sac", "td3") else Recall
    keys = {"temperature": 0.05} if "sac" in name else {"exploration_noise": 1.0} if name == "td3" else {}
    keys |= {"memory": 8, "sequence_length": 4, "memory_net": NETS[net]}
    keys["learning_rate"] = 0.003 if name == "td3" else 0.01  # A higher rate saturates its tanh.
    trial = Trial((AGENTS | RECENT)[name], env, **keys)
    trial.run(40)
    assert trial.last_rewards(env(), steps=4) == [1] * 6


def test_code_that_passes_sacs_memory_by_is_refused():
    class Forgetful(SquashedGaussianPolicy):
        def act(self, step, carry, noise):
            return self.gaussians(self.encoder(step))[0].tanh(), carry

    class OwnPolicy(SAC):
        policy_class = Forgetful

    class Augmenting(SAC):
        def critic_loss(self, batch, noise):
            changed = batch.observations | {"observation": batch.observations["observation"] + 1}
            return super().critic_loss(batch._replace(observations=changed), noise)

    class OwnActor(SAC):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.policy.actor = MLP(self.policy.encoder.size, 2)

    for kind, fix in ((OwnPolicy, "self.recall"), (Augmenting, "remembered"), (OwnActor, "actor.net")):
        with pytest.raises(ConfigError, match=fix):
            Trial(partial(kind, **AGENTS["sac"].keywords), Clock, memory=4).run(1)


def faulty(forward, unroll=Memory.unroll, **keys):
    return partial(type("Faulty", (Memory,), {"forward": forward, "unroll": unroll}), **keys)


def summing(self, inputs, carry):
    return inputs + carry, inputs + carry


def counting(self, inputs, carry):
    self.steps = getattr(self, "steps", 0) + 1
    return inputs * self.steps, carry


def never_emptied(self, inputs, carry, starts):
    return Memory.unroll(self, inputs, carry, starts & False)


def only_the_last_carry(self, inputs, carry, starts):
    outputs, carries = Memory.unroll(self, inputs, carry, starts)
    return outputs, carries[-1:].expand_as(carries)


class Gated(Memory):
    """Starts as the identity."""

    def __init__(self, size, span=None):
        super().__init__(size, span=span)
        self.gate = nn.Parameter(torch.zeros(size))

    def forward(self, inputs, carry):
        return inputs + self.gate * carry, inputs + carry


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda size: nn.GRUCell(size, size), "subclass of rl.nets.Memory"),
        (Memory, "that has forward"),
        (faulty(lambda self, inputs, carry: inputs), r"but gave \[3, 4\]"),
        (faulty(lambda self, inputs, carry: (inputs, (carry, carry))), "a tuple"),
        (faulty(lambda self, inputs, carry: (inputs, carry.repeat(1, 2))), r"\[3, 8\].*carry_size"),
        (faulty(summing, carry_size=3), "raised RuntimeError"),
        (faulty(lambda self, inputs, carry: (inputs.softmax(0), carry)), "rows of a batch apart"),
        (faulty(counting), "all its state in the carry"),
        (faulty(summing, span=2), "span=2"),
        (faulty(summing, never_emptied), "differs from its forward"),
        (faulty(summing, only_the_last_carry), "the one after each step"),
        (partial(Gated, span=2), "span=2"),
    ],
)
def test_a_memory_that_breaks_the_interface_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        build_memory(make, 4)


def test_sound_memories_pass_and_keep_their_mode_and_the_random_stream():
    class Deeper(Transformer):
        pass

    assert build_memory(partial(Deeper, window=2, layers=2), 4).training
    assert not build_memory(Gated, 4).gate.any()
    before = torch.get_rng_state()
    build_memory(faulty(lambda self, inputs, carry: (inputs + torch.randn_like(carry), carry)), 4)
    assert torch.equal(before, torch.get_rng_state())
