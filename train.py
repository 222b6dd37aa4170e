"""Train an agent: python train.py env=pendulum vec=subproc vec.num_envs=4"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.utils import instantiate
from omegaconf import DictConfig

from rl.config.launch import launch

if TYPE_CHECKING:
    from rl.training.run import Run


def train(run: "Run") -> dict[str, Any]:
    """Builds a run's parts and hands them to the loop. `rl.fit` calls this too."""
    # The slow imports wait until here, so that --help and a misspelt key answer at once.
    from rl.compile.choice import chosen_accelerator, chosen_device
    from rl.config.agents import build_agent, connect
    from rl.config.data_modes import refuse_other_mode
    from rl.config.envs import EnvRecipes
    from rl.config.key_trials import link_advantages
    from rl.config.mistakes import refuse_mistakes
    from rl.config.nodes import inherited_parameters, keys_of, partials
    from rl.core.seeding import Role, derived_seed
    from rl.runs.saved_policy import acting_spec
    from rl.runs.stored_spec import as_stored
    from rl.runs.teachers import open_teachers
    from rl.runs.warm_start import warm_start
    from rl.system import ranks
    from rl.training import loop
    from rl.training.collector import Collector
    from rl.training.evaluator import Evaluator
    from rl.training.offline import OfflineRounds
    from rl.training.parts import Parts
    from rl.training.schedules import Schedules
    from rl.training.videos import VideoRecorder
    from rl.training.workers import Workers

    if run.is_over():
        return run.summary
    config, settings, seed = run.request.buildable(), run.settings, run.settings.seed
    nodes = partials(config)  # Each node instantiates to its class, with the config's keys bound.

    with keys_of("logger"):
        logger = run.closing(instantiate(nodes.logger)())

    # Envs stay recipes, because each sub-env is built separately, and often in another process.
    stored = run.saved is not None and not (run.fork and run.fork.changes_envs)
    env = EnvRecipes(config, settings, stored, links=run.request.record["links"])
    device = chosen_device(settings.device, env.on_device)
    if settings.check_env:
        env.check()
    refuse_other_mode(config, settings)
    data = None
    if settings.dataset is not None:
        from rl.config.datasets import RunData  # It needs the data extra.

        data = RunData(run.request.config, settings, env)
    if data and settings.offline:
        source = run.closing(OfflineRounds(data.spec(device), settings.total_steps, data.sample))
    else:
        with keys_of("vec"):
            source = run.closing(
                Workers(env.for_workers(), device, settings)
                if settings.num_workers
                else Collector(instantiate(nodes.vec)(env.for_training, device), device, seed)
            )
    if data:
        data.refuse_misfit(source.spec)
    spec = source.spec = as_stored(source.spec, run.saved, config["init_from"])
    if run.fork:
        run.fork.refuse_other_spaces(spec)

    agent = build_agent(
        lambda **facts: instantiate(nodes.agent)(**facts), config, spec, device, settings.first_seed
    )
    open_teachers(agent, spec, config, device)
    starts_warm = config["init_from"] and run.saved is None
    inherited = warm_start(agent, spec, config, run.request.overrides) if starts_warm else {}

    with keys_of("buffer"):
        buffer_seed = derived_seed(seed, Role.BUFFER, ranks.rank())
        make_buffer = instantiate(nodes.buffer)
        if "goal_rules" in inherited_parameters(make_buffer.func):
            make_buffer.keywords["goal_rules"] = run.closing(env.goal_rules())
        if data:
            buffer = data.buffer(make_buffer, agent, spec, device, buffer_seed, is_new=run.saved is None)
            run.request.record["dataset"] = data.identity(run.saved)
        else:
            buffer = make_buffer(spec=spec, needs=agent.needs, device=device, seed=buffer_seed)
    connect(agent, buffer, spec)
    link_advantages(agent, config, spec)
    if run.saved is None or run.fork:
        refuse_mistakes(agent, config, spec, run.request.overrides)
    schedules = None
    if settings.schedules:
        schedules = Schedules(settings.schedules, config, spec, agent, buffer, run.request.overrides)

    callbacks = {}
    for name, node in nodes.callbacks.items():
        with keys_of(f"callbacks.{name}"):
            callbacks[name] = instantiate(node)()

    evaluator = Evaluator(
        env.for_evaluation(device),
        agent.policy,
        seed,
        env.evaluation,
        settings.worker_timeout,
        further=env.further(acting_spec(agent.policy, spec), device),
        outcome_keys=settings.outcome_keys,
        recorder=VideoRecorder(env.for_video(), run.files.path) if settings.eval.video else None,
        slow_start=env.simulates,
    )
    run.closing(evaluator)
    accelerator = chosen_accelerator(settings, device, agent.needs, spec, run.saved)
    with run.started(
        Parts(device, source, agent, buffer, evaluator, accelerator, logger, callbacks, schedules, inherited)
    ):
        loop.train(run)
    return run.summary


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(composed: DictConfig) -> dict[str, Any]:
    from rl.training.opening import open_run

    with open_run(composed) as run:
        return train(run)


if __name__ == "__main__":
    launch(main, Path(__file__).resolve().with_name("conf"))
