"""d3rlpy in its own environment: `python -m benchmarks.d3rlpy_process STEPS.npz AGENT SEED SETTINGS`.

Each line of its input is JSON. A number is that many updates to make, and the answer is their CPU seconds.
A list is observations, and the answer is the actions.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np


def built(agent: str, settings: dict[str, Any], seen: np.ndarray) -> Any:
    """Its defaults are ours, but for `settings`. Its `compile_graph` acts only on a GPU."""
    from d3rlpy import algos, models, optimizers, preprocessing

    def cosine(steps: int) -> Any:
        return optimizers.AdamFactory(lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(steps))

    keys = dict(settings)
    net, rate = models.VectorEncoderFactory(keys.pop("hidden")), keys.pop("learning_rate")
    updates = keys.pop("updates")
    keys["observation_scaler"] = preprocessing.StandardObservationScaler(seen.mean(0), seen.std(0))
    if agent == "bc":
        keys |= {"learning_rate": rate, "encoder_factory": net, "optim_factory": cosine(updates)}
        return algos.BCConfig(**keys).create()
    for part, steps in (("actor", updates // 2 if agent == "td3_bc" else updates), ("critic", updates)):
        keys |= {f"{part}_learning_rate": rate, f"{part}_encoder_factory": net}
        keys[f"{part}_optim_factory"] = cosine(steps)
    if agent == "td3_bc":
        return algos.TD3PlusBCConfig(**keys).create()
    return algos.IQLConfig(value_encoder_factory=net, weight_temp=keys.pop("beta"), **keys).create()


def main(path: str, agent: str, seed: str, settings: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # It logs there.
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    d3rlpy.seed(int(seed))
    steps = dict(np.load(path))
    dataset = d3rlpy.dataset.MDPDataset(**steps)
    learner = built(agent, json.loads(settings), steps["observations"])
    learner.build_with_dataset(dataset)
    for request in map(json.loads, sys.stdin):
        if isinstance(request, list):
            answer = learner.predict(np.array(request, np.float32)).tolist()
        else:
            began = time.process_time()
            for _ in range(request):  # The loop of its `fit`, without the logging.
                learner.update(dataset.sample_transition_batch(learner.batch_size))
            answer = time.process_time() - began
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
