"""The shipped agents and the examples compile whole: nothing falls back, and little is traced again."""

import pytest

from rl.compile.accelerator import Accelerator
from tests.commands import ROOT, SMALL, slow, train
from tests.training.test_memory_nets import remembering

EXAMPLES = f"--config-dir={ROOT / 'examples'}"
BATCHED = "vec=gpu", "device=cpu"
CASES = SMALL | {
    "ppo with memory": (*SMALL["ppo"], "agent.memory=4", "agent.sequence_length=4"),
    **{
        f"{agent} with {net}": remembering(agent, net)
        for agent, nets in {
            "ppo": "lstm transformer own",
            "sac": "gru transformer",
            "td3": "lstm",
            "a2c": "gru",
            "dqn": "lstm transformer",
        }.items()
        for net in nets.split()
    },
    "discrete sac with memory": (*remembering("sac", "own"), "env=cartpole"),
    "batched ppo with transformer": (*remembering("ppo", "transformer"), *BATCHED),
    "qmix with a memory each": (*remembering("qmix", "lstm"), "agent.share_parameters=false"),
    "ppo in bfloat16": (*SMALL["ppo"], "precision=bf16"),
    "batched ppo": (*SMALL["ppo"], *BATCHED),
    "batched dqn": (*SMALL["dqn"], *BATCHED, "agent.n_step=3"),
    "batched team": (*SMALL["ppo"], *BATCHED, "agent=mappo", "env=harvest", "env.num_agents=2"),
    "discrete sac": (*SMALL["sac"], "env=cartpole"),
    "simba": (*SMALL["ppo"], "net=simba"),
    "frame stack": (*SMALL["dqn"], "env=gym", "env.id=CartPole-v1", "env.frame_stack=2"),
    "residual_sac.py": (*SMALL["sac"], EXAMPLES, "critic_net=residual", "optimizer=adamw"),
    "auxiliary_ppo.py": (
        *SMALL["ppo"],
        EXAMPLES,
        "env=cartpole",
        "agent._target_=auxiliary_ppo.AuxiliaryPPO",
    ),
    "log_cosh_dqn.py": (*SMALL["dqn"], EXAMPLES, "agent._target_=log_cosh_dqn.LogCoshDQN"),
    "reinforce.py": (EXAMPLES, "agent=reinforce", "env=cartpole", "agent.rollout_steps=16"),
    "corridor_batched.py": (*SMALL["ppo"], *BATCHED, EXAMPLES, "env=corridor"),
}


@pytest.mark.parametrize("name", [name if name == "batched ppo" else slow(name) for name in CASES])
def test_nothing_runs_eagerly(name, trace_only, monkeypatch):
    histories, close = {}, Accelerator.close
    monkeypatch.setattr(Accelerator, "close", lambda self: (histories.update(self.histories), close(self)))
    train("run", *CASES[name], "compile=true", "total_steps=300", "checkpoint.every=100", "eval.max_steps=2")
    assert not {key: own["eager"] for key, own in histories.items() if own["eager"]}
    assert max(own["retraces"] for own in histories.values()) <= 1
