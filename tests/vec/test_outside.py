"""`vec=external` and `vec=envpool`."""

from functools import partial

import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import Accelerator
from rl.core.agent import Progress
from rl.core.errors import ConfigError
from rl.core.rows import real_steps
from rl.training.collector import Collector
from rl.vec.external import ExternalEnvs
from tests.commands import SMALL, refusal, resume, rows, run_here, slow, train
from tests.metrics.own_envs import NativeClocks, Reusing, normalized, own_vector, vector
from tests.rollouts import AGENTS, CPU, RECURRENT, SMALL_NET

MODES = ("NextStep", "SameStep", "Disabled")


def collecting(make_agent, make_vector, info_keys=(), outcome_keys=(), **settings):
    torch.manual_seed(0)
    collector = Collector(ExternalEnvs(make_vector, CPU, 2), CPU, 0)
    agent = make_agent(collector.spec, SMALL_NET, **settings)
    collector.start(agent.policy, agent.needs.rollout_steps, Accelerator(), None, info_keys, outcome_keys)
    return agent, collector


def sampled(buffer):
    batch, _ = buffer.sample()
    columns = (
        batch.observations["observation"],
        batch.next_observations["observation"],
        batch.rewards,
        batch.discounts,
    )
    return {tuple(values) for values in zip(*(column.flatten().tolist() for column in columns), strict=True)}


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
@pytest.mark.parametrize(("kind", "n_step"), [(UniformBuffer, 1), (PrioritizedBuffer, 2)])
@pytest.mark.parametrize("mode", MODES)
def test_replay_bootstraps_from_the_true_last_observation(mode, kind, n_step, ending):
    clocks = partial(vector, mode=mode, lengths=[3], ending=ending, actions="discrete")
    agent, collector = collecting(AGENTS["dqn"], clocks, n_step=n_step, gamma=0.5, batch_size=40)
    buffer = kind(collector.spec, agent.needs, CPU, 0, 40)
    for _ in range(5):
        new = collector.collect().rows
        buffer.add(new, Progress(int(real_steps(new).sum()), 0, 0))
    found = set().union(*(sampled(buffer) for _ in range(10)))
    goes_on = ending == "truncated"
    wanted = {(0, 1, 1, 0.5), (1, 2, 1, 0.5), (2, 3, 1, 0.5 * goes_on)}
    if n_step == 2:  # A window that meets the newest row is shorter.
        found -= {(0, 1, 1, 0.5), (1, 2, 1, 0.5)}
        wanted = {(0, 2, 1.5, 0.25), (1, 3, 1.5, 0.25 * goes_on), (2, 3, 1, 0.5 * goes_on)}
    assert {(a, b if discount else 3, r, discount) for a, b, r, discount in found} == wanted


@pytest.mark.parametrize("make", [AGENTS["ppo"], RECURRENT])
def test_ppo_gets_the_same_value_targets_in_every_mode(make):
    targets = []
    for mode in MODES:
        clocks = partial(vector, mode=mode, lengths=[3], ending="truncated")
        plain = {"normalize_observations": False, "normalize_rewards": False}
        agent, collector = collecting(make, clocks, gamma=0.5, gae_lambda=1.0, **plain)
        new = collector.collect().rows
        returns = agent.advantages(new, agent.policy, agent.critic)[0]["returns"]
        targets.append(returns[0, :3] if make is RECURRENT else returns[:6:2])  # The first sub-env's.
    last = (targets[0][2].item() - 1) / 0.5
    assert abs(last) > 0.01
    for found in targets:
        assert found.tolist() == pytest.approx([1.75 + last / 8, 1.5 + last / 4, 1 + last / 2], abs=1e-6)


def test_a_time_out_without_a_last_observation_is_left_out_and_named(caplog):
    agent, collector = collecting(AGENTS["dqn"], partial(NativeClocks, shows_last=False, seeded=False))
    buffer, new = UniformBuffer(collector.spec, agent.needs, CPU, 0, 40), collector.collect().rows
    buffer.add(new, Progress(16, 0, 0))
    assert set(buffer.sample()[0].next_observations["observation"][..., 0].flatten().tolist()) == {1, 2}
    assert "gives no info['final_obs']" in caplog.text
    assert "NativeClocks does not follow its seed" in caplog.text


@pytest.mark.parametrize("mode", MODES)
def test_an_info_is_of_its_own_observation_and_a_vector_wrappers_of_the_step(mode):
    def make(num_envs):
        envs = vector(num_envs, mode, lengths=[3, 5], actions="discrete", cost=7)
        return wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(envs))

    agent, collector = collecting(
        AGENTS["dqn"], make, ["cost"], ["episode.r", "deep.twice"], rollout_steps=40
    )
    new, _, _, totals = collector.collect()[:4]
    assert totals["episode.r"] == (totals["deep.twice"][0] / 2, totals["deep.twice"][1])
    buffer = UniformBuffer(collector.spec, agent.needs, CPU, 0, 80)
    buffer.add(new, Progress(80, 0, 0))
    batch, _ = buffer.sample()
    assert batch.observations["info.cost"].unique().tolist() == [-100]
    assert torch.equal(batch.next_observations["info.cost"] == 7, batch.discounts == 0)
    agent, collector = collecting(AGENTS["ppo"], make, ["cost"])
    batch, _ = agent.advantages(collector.collect().rows, agent.policy, agent.critic)
    valid = batch["valid"].bool()
    assert [batch[name][valid].unique().tolist() for name in ("info.cost", "next.info.cost")] == [
        [-100],
        [-100, 7],
    ]


def test_a_partial_reset_loses_nothing_and_must_be_partial():
    new, _, _, totals = collecting(AGENTS["ppo"], Reusing)[1].collect()[:4]
    assert (new["rewards"].sum((0, 2)).tolist(), totals["success_rate"]) == ([4, 2], (6, 6))
    with pytest.raises(ConfigError, match="reset_mask"):
        collecting(AGENTS["ppo"], partial(Reusing, obeys_mask=False))[1].collect()


def test_a_last_observation_that_may_have_missed_a_wrapper_is_not_used(caplog):
    class Scaled(VectorWrapper):
        def reset(self, **kwargs):
            observations, infos = self.env.reset(**kwargs)
            return observations / 10, infos

        def step(self, actions):
            observations, *rest = self.env.step(actions)
            return observations / 10, *rest

    new = collecting(AGENTS["ppo"], lambda num_envs: Scaled(NativeClocks(num_envs)))[1].collect().rows
    assert new["truncated"].any() and not new["final"].any()
    assert "A wrapper changes NativeClocks's observations" in caplog.text


@pytest.mark.parametrize("kind", [SyncVectorEnv, slow(AsyncVectorEnv)])
def test_running_statistics_in_the_sub_envs_are_refused(kind):
    with pytest.raises(ConfigError, match=r"NormalizeObservation.*agent\.normalize_observations"):
        ExternalEnvs(lambda num_envs: kind([normalized] * num_envs), CPU, 2)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_vector_env_with_a_state_dict_resumes_exactly(agent):
    constant = "agent.learning_rate_schedule=constant", *["agent.final_epsilon=1"] * (agent == "dqn")
    overrides = *SMALL[agent], *own_vector("SavedClocks"), *constant
    whole, _ = train("whole", *overrides, "total_steps=250"), train("parts", *overrides, "total_steps=100")
    result = resume("parts", "total_steps=250")
    assert (result["weights_sha256"], result["exact"]) == (whole["weights_sha256"], True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "vec",
    [
        ["vec=envpool"],
        ["vec=envpool", "num_workers=2"],
        ["vec=external", "vec.autoreset_mode=disabled"],
        ["vec=envpool", "env=atari", "eval.max_steps=5", "net.hidden=[8]"],
    ],
)
def test_they_repeat_and_say_that_a_resume_is_not_exact(vec, capsys):
    overrides = *SMALL["ppo"], "env=cartpole", *vec, "total_steps=150"
    assert train("run", *overrides)["weights_sha256"] == train("again", *overrides)["weights_sha256"]
    assert resume("run", "total_steps=400")["exact"] is False
    assert "saves no state" in "".join(capsys.readouterr())
    assert all(row["train/return"] == row["train/length"] for row in rows("run", "train/return"))
    run_here("rl.evaluate", "run", "--episodes=2")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (own_vector("NativeClocks", states_mode=False), "vec.autoreset_mode="),
        slow(
            [*own_vector("NativeClocks"), "vec.autoreset_mode=next_step"],
            "states the autoreset mode SameStep",
        ),
        slow(own_vector("Errands"), "takes num_envs"),
        slow(["vec=envpool", "+env.kwargs.batch_size=1"], "is for vec=envpool to set"),
        slow(["vec=envpool", "+env.kwargs.g=3"], "has no env.kwargs.g"),
        slow(["vec=envpool", "env=gym", "env.id=tests.probes:Clock-v0"], "EnvPool has no"),
    ],
)
def test_refusals(overrides, words):
    assert words in refusal(train, "run", *SMALL["ppo"], *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled", None])
def test_ppo_solves_cartpole(mode):
    vec = ["vec=external", f"vec.autoreset_mode={mode}"] if mode else ["vec=envpool"]
    results = [
        train(f"{seed}", "env=cartpole", *vec, f"seed={seed}", "eval.episodes=20", "eval.every=0")
        for seed in range(3)
    ]
    assert sorted(result["eval_return"] for result in results)[1] >= 450
