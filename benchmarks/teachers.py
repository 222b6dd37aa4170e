"""Each stage of docs/teachers.md, on seeds that played no part in tuning: python -m benchmarks.teachers"""

import contextlib
import sys
import tempfile

import gymnasium
import numpy as np

import rl

SEEDS, LEAST_TEACHER, LEAST_SHARE = range(1, 4), -200, 0.9
BLIND = "agent.actor_keys=[angle] agent.memory=32"
STUDENT = "vec=gpu agent=dagger agent.teacher=teacher"
TUNING = (
    f"vec=gpu init_from=student {BLIND} agent.sequence_length=8 vec.num_envs=128 agent.rollout_steps=32 "
    "agent.learning_rate=1e-4 agent.clip_range=0.2 agent.gamma=0.99"
)
STAGES = {
    "teacher": "vec=gpu",
    "student": f"{STUDENT} {BLIND}",
    "student without memory": f"{STUDENT} agent.actor_keys=[angle]",
    "fine-tuned": TUNING,
}


def random_play(seed: int) -> float:
    envs = gymnasium.make_vec("Pendulum-v1", 100)
    envs.reset(seed=100 * seed)
    envs.action_space.seed(seed)
    return float(np.mean(sum(envs.step(envs.action_space.sample())[1] for _ in range(200))))


def main() -> None:
    missed = False
    for seed in SEEDS:
        floor, scores = random_play(seed), {}
        print(f"seed {seed}, random play: {floor:.0f}")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for stage, overrides in STAGES.items():
                common = "env=pendulum_parts", f"seed={seed}", "logger=none", "eval.every=0"
                scores[stage] = rl.fit(*common, *overrides.split(), folder=stage).summary["eval_return"]
                share = (scores[stage] - floor) / (scores["teacher"] - floor)
                missed |= scores["teacher"] < LEAST_TEACHER or (BLIND in overrides and share < LEAST_SHARE)
                print(f"seed {seed}, {stage}: {scores[stage]:.0f}, {share:.1%} of the gain", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
