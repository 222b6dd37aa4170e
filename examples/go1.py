"""Train Unitree's Go1 to follow velocity commands, and export its actor: python examples/go1.py

It needs the mjlab and export extras. Arguments are overrides, as in total_steps=50_000_000.
"""

import subprocess
import sys

import numpy as np
import onnxruntime

import rl

task = ["env=mjlab", "env.task=Mjlab-Velocity-Flat-Unitree-Go1", "vec=gpu"]
result = rl.fit(*task, *sys.argv[1:])
subprocess.run([sys.executable, "-m", "rl.export", result.folder], check=True)

# The robot needs only this file and the actor's observations. The critic's stay in the simulator.
actor = onnxruntime.InferenceSession(result.folder / "policy.onnx")
observation = np.zeros((1, 48), np.float32)
observation[0, 8], observation[0, 45] = -1.0, 0.5  # Upright and at rest, and told to walk at 0.5 m/s.
(action,) = actor.run(["action"], {"observation.actor": observation})
print("Joint targets, before the task's scale and offset:", action[0].round(3).tolist())
