"""Train an agent: python train.py env=pendulum vec=subproc vec.num_envs=4"""

from pathlib import Path

import hydra
from omegaconf import DictConfig

from rl.cli.config import recipe
from rl.cli.job import Job
from rl.cli.launch import launch
from rl.cli.opening import open_job
from rl.core import ranks


def train(job: Job) -> None:
    # Torch is imported only here, so that --help and a misspelt key answer at once.
    import torch

    from rl.accel.choice import chosen_accelerator, chosen_device
    from rl.cli.parts import Envs, make_agent
    from rl.core.seeding import Role, derived_seed
    from rl.runtime.collector import Collector
    from rl.runtime.evaluator import Evaluator
    from rl.runtime.training import Training
    from rl.runtime.workers import Workers

    config, settings, seed, saved = job.config, job.settings, job.settings.seed, job.checkpoint()
    torch.set_num_threads(settings.threads)
    envs = Envs(config, settings)
    device = chosen_device(settings.device, envs.on_device)
    if settings.check_env:
        envs.check()
    source = job.closing(
        Workers(envs.for_training(), device, settings)
        if settings.num_workers
        else Collector(envs.for_training()(device), device, seed, ranks.rank())
    )
    agent = make_agent(config, source.spec, device, seed)
    buffer = recipe(config["buffer"], "buffer")(
        spec=source.spec, needs=agent.needs, device=device, seed=derived_seed(seed, Role.BUFFER, ranks.rank())
    )
    evaluator = job.closing(Evaluator(envs.for_evaluation(device), agent.policy, seed, settings.eval))
    wrap = chosen_accelerator(settings, device, agent.needs, source.spec, saved)
    parts = source, agent, buffer, evaluator, wrap, job.folder, job.logger
    job.run(Training(settings, *parts, job.blueprint(source.spec, device, buffer.device, wrap)), saved)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(composed: DictConfig) -> None:
    with open_job(composed) as job:
        train(job)


if __name__ == "__main__":
    launch(main, Path(__file__).resolve().with_name("conf"))
