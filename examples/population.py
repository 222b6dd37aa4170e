"""Population-based training (Jaderberg et al., 2017), built on forks: python examples/population.py"""

import random
import sys

import rl

STEPS, GENERATIONS = 2_000, 5  # A generation's env steps.
settings = ["env=cartpole", "agent.learning_rate_schedule=constant", f"total_steps={STEPS}", *sys.argv[1:]]
rates = [1e-6, 1e-5, 3e-5, 1e-4]  # All are too low.
choices = random.Random(0)

runs = [rl.fit(*settings, f"seed={n}", f"agent.learning_rate={rate}") for n, rate in enumerate(rates)]
for generation in range(2, GENERATIONS + 1):
    ranked = sorted(zip(runs, rates, strict=True), key=lambda pair: -pair[0].summary["score"])
    best, runs, rates = ranked[: len(ranked) // 2], [], []
    total_steps = f"total_steps={generation * STEPS}"
    for parent, rate in best:
        # The better half goes on unchanged.
        runs.append(rl.fit(f"fork={parent.folder}", total_steps))
        # The worse half gives way to copies of it (exploit), with other rates and seeds (explore).
        other, seed = rate * choices.choice([0.5, 2, 4]), choices.randrange(2**31)
        runs.append(
            rl.fit(f"fork={parent.folder}", total_steps, f"agent.learning_rate={other}", f"seed={seed}")
        )
        rates += [rate, other]

winner, rate = max(zip(runs, rates, strict=True), key=lambda pair: pair[0].summary["score"])
print(f"Best return {winner.summary['score']:.0f}, at a learning rate of {rate:.2g}, in {winner.folder}")
