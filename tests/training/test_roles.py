"""Roles in whole runs: backends, images, saved policies, resumes, warm starts and users' own agents."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rl
from benchmarks.privileged import Wages, steps_to_learn
from rl.agents.off_policy import action_values
from rl.agents.ppo import PPO
from rl.agents.sac import SAC
from rl.core.errors import ConfigError
from rl.runs.checkpoints import Checkpoints
from tests.agents.test_roles import same
from tests.commands import QUICK, SMALL, merged, refusal, resume, run_here, slow, summary, sweep, train
from tests.role_probes import OBSERVATIONS

OWN = ("agent.actor_keys=[own]", "total_steps=120")
GRU = ("agent.memory=4", "agent.sequence_length=4")
CNN = ("net=cnn_minatar", "net.convolutions=[[2,3,2]]", "net.hidden=[8]")


def env(team=False, **kwargs):
    chosen = ("env=gym", "env.id=tests.role_probes:Secretive-v0")
    chosen = ("env=pettingzoo", "env.id=tests.role_probes") if team else chosen
    return (*chosen, *(f"+env.kwargs.{key}={value}" for key, value in kwargs.items()))


def small(agent):
    """Without the keys of the agent's usual env."""
    return [word for word in SMALL[agent] if not word.lstrip("+").startswith("env")]


def fit(*overrides, **objects):
    return rl.fit(*merged(*QUICK, *overrides), **objects)


def weights(folder):
    saved = Checkpoints(Path(folder)).load("final", ("agent",))["agent"]
    return {name: value for name, value in saved.items() if torch.is_tensor(value)}


def episode(policy, observations):
    policy.reset()
    return [policy(observation) for observation in observations]


@pytest.mark.parametrize(
    ("agent", "observations", "more", "inputs"),
    [
        ("ppo", "secret_image", (*GRU, *CNN), None),
        slow("ppo", "own_image", (*GRU, *CNN, "agent.center_images=true"), "own"),
        slow("ppo", "own_image", (*CNN, "agent.critic_keys=[secret]"), None),
        slow("ppo", "masked", ("+env.kwargs.actions=discrete",), "action_mask own"),
        slow("a2c", "secret_image", ("critic_net=cnn_minatar",), None),
        slow("a2c", "nested", ("agent.actor_keys=[own.arm]",), "own.arm"),
        slow("sac", "images", (*CNN, "agent.critic_keys=[secret,own]"), "own.0 own.1"),
        slow("sac", "masked", ("+env.kwargs.actions=discrete",), None),
        slow("td3", "secret_image", (*CNN, "env.frame_stack=2"), "own"),
        slow("droq", "secret_image", CNN, None),
        slow("tqc", "own_image", (*CNN, "agent.n_step=3"), None),
        slow("crossq", "secret_image", CNN, None),
        slow("td7", "vectors", (), "own"),
    ],
)
def test_a_saved_policy_needs_only_the_actors_entries(agent, observations, more, inputs):
    train(
        "run",
        *small(agent),
        *env(observations=observations),
        *OWN,
        "agent.normalize_observations=true",
        *more,
    )
    policy = rl.load_policy("run")
    assert "secret" not in policy.observation_space.spaces
    policy.observation_space.seed(0)
    own = [policy.observation_space.sample() for _ in range(4)]
    actions = episode(policy, own)
    for secret in (OBSERVATIONS[observations]["secret"].sample(), np.nan):
        np.testing.assert_array_equal(episode(policy, [each | {"secret": secret} for each in own]), actions)
    with pytest.raises(ValueError, match=r"must be a dict with keys.*'own'"):
        policy({"secret": own[0]["own"]})
    if inputs:
        names = [f"observation.{name}" for name in inputs.split()] + ["carry.actor"] * (GRU[0] in more)
        assert_exports("run", policy, own[0], names)


def assert_exports(folder, policy, observation, inputs):
    run_here("rl.export", folder)
    session = onnxruntime.InferenceSession(f"{folder}/policy.onnx")
    assert [given.name for given in session.get_inputs()] == inputs
    parts = [np.array([part]) for part in policy.spec.layout.split(observation)]
    parts += [np.zeros((1, 4), np.float32)] * (len(inputs) - len(parts))
    (action,) = session.run(["action"], dict(zip(inputs, parts, strict=True)))
    np.testing.assert_allclose(action[0], episode(policy, [observation])[0], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "kwargs", "more"),
    [
        ("mappo", {"masks": "info"}, GRU),
        ("mappo", {"observations": "secret_image"}, (*CNN, "agent.share_parameters=false")),
        ("maddpg", {"observations": "own_image", "actions": "unit"}, (*CNN, "agent.critic_keys=[secret]")),
    ],
)
def test_a_teams_policy_needs_only_the_actors_entries(agent, kwargs, more):
    train("run", *small(agent), *env(team=True, **kwargs), *OWN, *more)
    policy, space = rl.load_policy("run"), OBSERVATIONS[kwargs.get("observations", "vectors")]
    whole = {name: space.sample() for name in ("a0", "a1")}
    infos = {name: {"action_mask": np.int8([1, 0, 1])} for name in whole}
    actions = policy(whole, infos)
    policy.reset()
    np.testing.assert_equal(
        policy({name: {"own": each["own"]} for name, each in whole.items()}, infos), actions
    )
    run_here("rl.export", "run")
    names = [given.name for given in onnxruntime.InferenceSession("run/policy.onnx").get_inputs()]
    assert any("own" in name for name in names) and not any("secret" in name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "sac"])
def test_backends_give_the_same_bits_and_so_does_a_resume(agent):
    words = (*small(agent), *env(), *OWN, "agent.normalize_observations=true", *GRU * (agent == "ppo"))
    wanted = train("sync", *words, "total_steps=200")["weights_sha256"]
    for vec in ("thread", "subproc", "external"):
        assert train(vec, *words, "total_steps=200", f"vec={vec}")["weights_sha256"] == wanted
    train("halves", *words)
    assert "agent.critic_keys" in refusal(resume, "halves", "agent.critic_keys=[own]")
    assert resume("halves", "total_steps=200")["weights_sha256"] == wanted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "more"),
    [
        ("a2c", ("num_workers=1",)),
        ("ppo", ("vec=external", "vec.autoreset_mode=same_step", "compile=true", *GRU)),
        ("sac", ("vec=external", "vec.autoreset_mode=same_step", "compile=true")),
    ],
)
def test_a_critic_learns_from_its_entries_wherever_they_are_collected(agent, more):
    """And from no others, not in a time-out's last observation either. The actor ignores its inputs."""
    words = (*small(agent), *env(), *OWN, "agent.critic_keys=[secret]", *more)
    words += ("net._target_=tests.agents.test_roles.Deaf", "critic_net=mlp", "critic_net.hidden=[8]")
    critics = {}
    for halved in ("null", "own", "secret"):
        train(
            f"with-{halved}",
            *(w for w in words if "net.hidden=[16]" not in w),
            f"+env.kwargs.halved={halved}",
        )
        critics[halved] = {n: v for n, v in weights(f"with-{halved}").items() if n.startswith("critic")}
    assert same(critics["null"], critics["own"]) and not same(critics["null"], critics["secret"])


@pytest.mark.slow
def test_hindsight_gives_a_privileged_critic_the_new_goals():
    words = (*small("sac"), "env=gym", "env.id=tests.goal_probes:Stairs-v0", "buffer=her", "total_steps=200")
    words += ("agent.normalize_observations=true", "agent.actor_keys=[observation,desired_goal]")
    train("run", *words, "agent.critic_keys=[desired_goal,achieved_goal]")
    found = weights("run")
    assert torch.equal(found["critic_preprocessor.parts.0.shift"], found["policy.encoder.parts.1.shift"])
    assert rl.load_policy("run").observation_space.keys() == {"desired_goal", "observation"}


@pytest.mark.slow
def test_evaluation_envs_may_lack_the_privileged_entry(capsys):
    blind = "+eval.envs.blind.kwargs.without=secret"
    train("run", *small("ppo"), *env(), *OWN, blind)
    scores = []
    for changes in ((), ("+env.kwargs.without=secret",)):
        capsys.readouterr()
        run_here("rl.evaluate", "run", "--episodes=3", "--json", *changes)
        scores.append(json.loads(capsys.readouterr().out)["returns"])
    assert scores[0] == scores[1]
    assert "another observation_space" in refusal(run_here, "rl.evaluate", "run", "+env.kwargs.without=own")


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "td7"])
def test_a_warm_start_inherits_both_roles_and_refuses_others(agent):
    words = (*small(agent), *env(), *OWN, "agent.critic_keys=[secret]", "agent.normalize_observations=true")
    train("run", *words)

    class Inherited(rl.Callback):
        def on_start(self, run):
            found, wanted = run.agent.state_dict(), weights("run")
            names = [name for name in wanted if "critic" in name and "optimizer" not in name]
            assert any("shift" in name for name in names)
            assert all(torch.equal(found[name], wanted[name]) for name in names)

    assert fit(*words, "init_from=run", callbacks=[Inherited()]).summary["status"] == "finished"
    for role, keys in (("actor", "[secret]"), ("critic", "[own]")):
        assert f"its {role} saw" in refusal(train, role, *words, "init_from=run", f"agent.{role}_keys={keys}")


class Declaring(Wages):
    actor_keys, critic_keys = ("position",), ("wage", "position")


class Choosing(Declaring):
    action_space = spaces.Discrete(2)

    def advance(self, state, actions, uniforms):
        return super().advance(state, actions.reshape(-1, 1) - 0.5, uniforms)


BATCHED = ("vec=gpu", "device=cpu", "total_steps=100")


@pytest.mark.parametrize("agent", ["dqn", *map(slow, ("rainbow", "pqn", "sac", "ppo"))])
def test_no_agent_acts_on_an_entry_that_the_env_keeps_for_critics(agent):
    policy = fit(*small(agent), *BATCHED, env=Choosing).policy
    assert list(policy.observation_space) == ["position"]
    assert policy({"position": np.float32([0.5, 0])}) in policy.action_space


@pytest.mark.slow
def test_an_agents_keys_come_before_the_envs_one_by_one():
    result = fit(*small("ppo"), *BATCHED, "agent.actor_keys=[wage]", env=Declaring)
    assert list(result.policy.observation_space) == ["wage"]
    shapes = {n: len(v) for n, v in weights(result.folder).items() if n.startswith("critic") and "shift" in n}
    assert shapes == {"critic.encoder.parts.0.shift": 1, "critic.encoder.parts.1.shift": 2}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("agent=dqn", "agent.actor_keys=[own]"), "takes no agent.actor_keys, which is for agents with"),
        slow(
            ("agent=pqn", "+agent.critic_keys=[own]"), "takes no agent.critic_keys, which is for agents with"
        ),
        slow(("agent.critic_keys=[other]",), "agent.critic_keys has other, which is no entry"),
        slow(("agent=sac", "agent.actor_keys=[]"), "agent.actor_keys must be a list of one or more"),
        slow(("env.id=CartPole-v1", "agent.actor_keys=[own]"), "picks entries of a Dict"),
        slow(("agent=td7", "+env.kwargs.observations=secret_image", *OWN), "td7 embeds vectors"),
    ],
)
def test_a_command_with_bad_roles_gets_one_message(words, message):
    assert message in refusal(train, "run", *env(), *words)


class ByDefault(PPO):
    def __init__(self, actor_keys=("own",), **kwargs):
        super().__init__(actor_keys=actor_keys, **kwargs)


class Inside(PPO):
    def __init__(self, **kwargs):
        super().__init__(actor_keys=["own"], **kwargs)


class Unaware(SAC):
    def actor_loss(self, batch, noise):
        features = self.policy.encoder(batch.observations)
        return -action_values(self.critics, features, self.policy.gaussians(features)[0].tanh()).mean(), {}


@pytest.mark.slow
def test_a_subclass_may_choose_its_roles():
    words = (*small("ppo"), *env(observations="images"), "total_steps=60")
    for agent, net in ((ByDefault, CNN), (Inside, ())):
        assert list(fit(*words, *net, agent=agent).policy.observation_space) == ["own"]
    for observations, message in (
        ("images", "too few for its images"),
        ("own_image", "inside its constructor"),
    ):
        with pytest.raises(ConfigError, match=message):
            fit(*words, *CNN, *env(observations=observations), agent=Inside)


@pytest.mark.slow
def test_a_subclass_that_feeds_the_critics_the_actors_features_is_refused():
    words = (*small("sac"), *env(), *OWN)
    with pytest.raises(ConfigError, match=r"Unaware.actor_loss uses policy.encoder for the critics"):
        fit(*words, "agent.critic_keys=[secret]", agent=Unaware)
    assert fit(*words, "agent.critic_keys=[own]", agent=Unaware).summary["status"] == "finished"


@pytest.mark.slow
def test_a_privileged_critic_learns_in_fewer_steps():
    steps = steps_to_learn("privileged", 0, most=30_000)
    assert steps < 30_000 and steps_to_learn("blind", 0, most=2 * int(steps)) == np.inf


@pytest.mark.slow
def test_a_resume_keeps_the_roles_that_the_env_had(monkeypatch):
    words = (*small("sac"), *BATCHED, "compile=true")
    wanted = fit(*words, "total_steps=200", env=Declaring).summary["weights_sha256"]
    folder = fit(*words, env=Declaring).folder
    monkeypatch.setattr(Declaring, "critic_keys", ("position", "wage"))
    assert resume(folder, "total_steps=200")["weights_sha256"] == wanted


@pytest.mark.slow
def test_a_report_tells_the_roles_of_a_sweep_apart():
    sweep("jobs", *small("ppo"), *env(), *OWN, "agent.critic_keys=[own],[own,secret]")
    run_here("rl.report", "jobs")
    assert summary("jobs/0")["weights_sha256"] != summary("jobs/1")["weights_sha256"]
    _, *variants = Path("jobs/report/table.csv").read_text().splitlines()
    assert sorted("secret" in line for line in variants) == [False, True]
