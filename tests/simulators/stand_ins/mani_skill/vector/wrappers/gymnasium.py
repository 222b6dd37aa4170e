from copy import deepcopy


class ManiSkillVectorEnv:
    def __init__(self, env, num_envs=1, auto_reset=True, ignore_terminations=False):
        task = self.unwrapped = env.unwrapped
        assert ignore_terminations or not task.reconfiguration_freq or task.num_envs == 1
        self._ignore, self.single_action_space = ignore_terminations, task.single_action_space
        self._step, self.reset, self.close = env.step, env.reset, env.close

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = self._step(actions)
        terminated &= not self._ignore
        if (ended := terminated | truncated).any():
            last = deepcopy({"final_observation": observations, "final_info": infos})
            observations, infos = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            infos |= last | {"_final_info": ended, "_final_observation": ended}
        return observations, rewards, terminated, truncated, infos
