"""Train an agent: python train.py env=pendulum vec=subproc vec.num_envs=4"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from omegaconf import DictConfig

from rl.config.launch import freeze_imports, launch

if TYPE_CHECKING:
    from rl.training.job import Job


def train(job: "Job") -> dict[str, Any]:
    # What is slow to import comes only here, so that --help and a misspelt key answer at once.
    import torch

    from rl.accel.choice import chosen_accelerator, chosen_device
    from rl.config.envs import Envs
    from rl.config.parts import make_agent, make_buffer
    from rl.training.collector import Collector
    from rl.training.evaluator import Evaluator
    from rl.training.training import Training
    from rl.training.workers import Workers

    freeze_imports()
    config, settings, seed, saved = job.config, job.settings, job.settings.seed, job.checkpoint()
    torch.set_num_threads(settings.threads)
    envs = Envs(config, settings)
    device = chosen_device(settings.device, envs.on_device)
    if settings.check_env:
        envs.check()
    source = job.closing(
        Workers(envs.for_training(), device, settings)
        if settings.num_workers
        else Collector(envs.for_training()(device), device, seed)
    )
    agent = make_agent(config, source.spec, device, seed)
    buffer = make_buffer(config, source.spec, agent, device, seed)
    evaluator = job.closing(Evaluator(envs.for_evaluation(device), agent.policy, seed, settings.eval))
    wrap = chosen_accelerator(settings, device, agent.needs, source.spec, saved)
    parts = source, agent, buffer, evaluator, wrap, job.folder, job.logger
    return job.run(Training(settings, *parts, job.blueprint(source.spec, device, buffer.device, wrap)), saved)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(composed: DictConfig) -> dict[str, Any]:
    from rl.training.opening import open_job

    with open_job(composed) as job:
        return train(job)


if __name__ == "__main__":
    launch(main, Path(__file__).resolve().with_name("conf"))
