"""Fine-tuning a saved policy on a changed env, with a frozen layer: python examples/fine_tune.py"""

import sys

from torch import nn

import rl
from rl.core.callback import RunView


def net(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class FreezeFirstLayer(rl.Callback):
    def on_start(self, run: RunView) -> None:
        run.agent.policy.actor[0].requires_grad_(False)


settings = ["env=pendulum", *sys.argv[1:]]
trained = rl.fit(*settings, net=net)
changes = ["+env.kwargs.g=12", f"init_from={trained.folder}", "agent.learning_rate=1e-3", "total_steps=20000"]
tuned = rl.fit(*changes, *settings, net=net, callbacks=[FreezeFirstLayer()])
print(f"Return under the stronger gravity: {tuned.summary['eval_return']:.0f}")
