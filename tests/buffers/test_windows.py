"""Windows of rows, and the transitions made of them, against a plain list."""

import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer
from rl.core.agent import Needs, Progress
from rl.core.rows import stacked
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.ops.windows import lambda_returns, transitions, window_priorities
from rl.vec.host import HostEnvs
from tests.buffers.test_frames import rounds
from tests.probes import UNIT, Sampler
from tests.rollouts import CPU
from tests.team_probes import Shifts

GAMMA, NAME = 0.5, spaces.Box(-9999, 9999, (3,))
ENDS = ("terminated", "truncated")


class History:
    """Random episodes. An observation is its (time, sub-env, agent); a `final` one has minus its time."""

    def __init__(self, mode, envs, seed):
        self.mode, self.random, self.envs = mode, np.random.default_rng(seed), envs
        self.agents = 3 if mode == "team" else 1
        self.rows = [[self._reset() for _ in range(envs)]]
        self.spec = EnvSpec(NAME, UNIT, envs, finals=mode == "same_step")
        if mode == "team":
            self.spec = EnvSpec.of_team(Team((0, 1, 2), (NAME,) * 3, (UNIT,) * 3), envs, NAME)

    def _reset(self):
        there = [agent == 0 or self.random.random() < 0.7 for agent in range(self.agents)]
        return [self._entry(first=True, alive=on, terminated=not on) for on in there]

    @staticmethod
    def _entry(**values):
        return dict.fromkeys(("first", "alive", "final", *ENDS), False) | {"rewards": 0.0} | values

    def _next(self, last):
        if not any(own["alive"] for own in last):
            return self._reset()
        row = []
        for own in last:
            if own["alive"]:
                end = self.random.choice(["alive", *ENDS], p=[0.7, 0.15, 0.15])
                row.append(self._entry(rewards=float(self.random.integers(1, 9)), **{end: True}))
            else:
                row.append(self._entry(**{"alive" if self.random.random() < 0.3 else "terminated": True}))
        if self.mode == "same_step" and not row[0]["alive"]:
            row[0] |= {"first": True, "alive": True, "final": row[0]["truncated"]}
        return row

    def round(self, steps):
        start = len(self.rows) - 1
        for _ in range(steps):
            self.rows.append([self._next(last) for last in self.rows[-1]])
        part = self.rows[start:]
        rows = {
            k: torch.tensor([[[own[k] for own in e] for e in row] for row in part]) for k in part[0][0][0]
        }
        axes = torch.arange(start, len(self.rows)), torch.arange(self.envs), torch.arange(self.agents)
        rows["observation"] = names = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).float()
        rows |= {"actions": names[..., :1].clone(), "state": names[:, :, :1] + 0.5, "carry.q": names + 0.25}
        rows["actions"][-1] = torch.nan
        if self.mode == "same_step":
            rows["final.observation"] = names * torch.tensor([-1, 1, 1])
        else:
            del rows["final"]
        return {k: v for k, v in rows.items() if self.mode == "team" or k not in ("alive", "state")}

    def is_step(self, time, env, agent):
        return time + 1 < len(self.rows) and self.rows[time][env][agent]["alive"]

    def n_step(self, time, env, agent, most):
        """The reward, the discount, and the time that the next observation shows."""
        reward = 0.0
        for step in range(1, most + 1):
            after = self.rows[time + step][env][agent]
            reward += GAMMA ** (step - 1) * after["rewards"]
            if any(after[end] for end in ENDS) or not self.is_step(time + step, env, agent):
                break
        return reward, GAMMA**step * (not after["terminated"]), (time + step) * (-1 if after["final"] else 1)

    def check(self, batch, n_step):
        """Returns the (time, env, agent) of each transition with a weight."""
        counted = []
        for (sample, agent), weight in np.ndenumerate(batch.weights.numpy()):
            time, env, own = map(int, batch.observations["observation"][sample, agent])
            assert own == agent or not batch.weights[:, agent].any()
            assert self.is_step(time, env, own)  # Stand-ins are real too.
            assert batch.actions[sample, agent] == time
            reward, discount, end = self.n_step(time, env, own, n_step)
            assert (batch.rewards[sample, agent], batch.discounts[sample, agent]) == (reward, discount)
            assert batch.next_observations["observation"][sample, agent].tolist() == [end, env, own]
            counted += [(time, env, agent)] * bool(weight)
        return counted


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from([UniformBuffer, PrioritizedBuffer]),
    st.sampled_from(["next_step", "same_step", "team"]),
    st.tuples(st.integers(1, 3), st.integers(0, 3), st.integers(1, 4), st.integers(1, 3), st.integers(0, 99)),
    st.lists(st.integers(1, 7), min_size=1, max_size=7),
)
def test_windows_are_what_a_plain_list_holds(kind, mode, sizes, lengths):
    (envs, burn_in, length, n_step, seed), depth = sizes, 10
    history = History(mode, envs, seed)
    needs = Needs(False, 7, 1.0, 6, n_step, GAMMA, length, burn_in, state=mode == "team")
    make = lambda: kind(history.spec, needs, CPU, seed, envs * depth)  # noqa: E731
    buffer = make()
    for steps in lengths:
        buffer.add(history.round(steps), Progress(steps, 0, 0))
        buffer, state = make(), buffer.state_dict()
        buffer.load_state_dict(state)
        windows, _ = buffer.sample()
        newest = len(history.rows) - 1
        oldest, seen, wanted = max(newest - depth, 0), windows.observations["observation"], []
        assert len(seen) == burn_in + length + n_step
        assert torch.equal(windows.observations["carry.q"], seen + 0.25)
        assert mode != "team" or torch.equal(windows.observations["state"], seen[:, :, :1] + 0.5)
        for place, sample, agent in np.ndindex(*windows.valid.shape):
            drawn, env, _ = map(int, seen[burn_in, sample, 0])
            time, at = drawn + place - burn_in, (place, sample, agent)
            assert seen[at].tolist() == [np.clip(time, oldest, newest), env, agent]
            held = oldest <= time <= newest
            valid = held and history.is_step(time, env, agent)
            assert (windows.stored[place, sample], windows.valid[at]) == (held, valid)
            if held:
                joins = place > 0 and time > oldest and not history.rows[time - 1][env][agent]["alive"]
                assert windows.starts[at] == (history.rows[time][env][agent]["first"] or joins)
            wanted += [(time, env, agent)] * (valid and 0 <= place - burn_in < length)
        assert windows.valid[burn_in].any(-1).all()
        assert history.check(transitions(windows.since(burn_in), n_step, GAMMA), n_step) == wanted


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_teams_transitions_end_with_each_agents_own_last_step(n_step):
    history = History("team", 2, 0)
    buffer = UniformBuffer(history.spec, Needs(False, 20, 1.0, 400, n_step, GAMMA), CPU, 0, 400)
    buffer.add(history.round(20), Progress(20, 0, 0))
    batch, _ = buffer.sample()
    steps = {key for key in np.ndindex(20, 2, 3) if history.is_step(*key)}
    assert set(history.check(batch, n_step)) == steps
    assert batch.weights.mean().item() == pytest.approx(1)


def test_windows_of_frame_stacks_are_those_that_the_env_gave():
    envs = HostEnvs(lambda: wrappers.FrameStackObservation(Sampler("image", longest=9), 4), CPU, "sync", 2)
    buffer, history = UniformBuffer(envs.spec, Needs(False, 5, 1.0, 20, 1, GAMMA, 3, 2), CPU, 0, 20), []
    for rows in rounds(envs, [3, 1, 5, 2, 5, 5, 1, 4]):
        history = history[:-1] + list(rows["observation"])
        buffer.add(rows, Progress(1, 0, 0))
        windows, _ = buffer.sample()
        given = torch.cat(history)[windows.actions[..., 0, 0]]
        assert torch.equal(windows.observations["observation"], given)


def test_a_state_that_only_joins_the_observations_is_not_stored_again():
    envs = HostEnvs(lambda: Shifts(with_state=False), CPU, "sync", 1)
    rows = stacked([envs.reset([0]), envs.step(actions := torch.zeros(1, 3, dtype=torch.int64))])
    buffer = UniformBuffer(envs.spec, Needs(False, 1, 1.0, 1, window=1, state=True), CPU, 0, 9)
    buffer.add(rows | {"actions": actions.expand(2, 1, 3)[..., None]}, Progress(1, 0, 0))
    assert "state" not in buffer.ring.fields
    assert torch.equal(buffer.sample()[0].observations["state"], rows["state"])


def test_lambda_returns_and_priorities_by_hand():
    rewards, values = torch.tensor([1.0, 2, 3, 4]), torch.tensor([10.0, 20, 30, 40])
    discounts, follows = torch.full((4,), 0.5), torch.tensor([True, True, False, True])
    # One step ahead they are 6, 12, 18 and 24; two steps ahead, 6.25, 11.75 and 18.
    assert lambda_returns(rewards, values, discounts, follows, 3, 0.25).tolist() == [6.21875, 11.75]
    assert lambda_returns(rewards, values, discounts, follows, 3, 1.0).tolist() == [6.5, 11]
    errors, valid = torch.tensor([1.0, -3, torch.nan]).view(3, 1, 1), torch.tensor([True, True, False])
    assert window_priorities(errors, valid.view(3, 1, 1)).item() == pytest.approx(0.9 * 3 + 0.1 * 2)
