"""Each rule of Harvest and Cleanup, on maps drawn for it."""

import numpy as np
import pytest
import torch
from pettingzoo.test import parallel_api_test, parallel_seed_test

from rl.envs import dilemmas, gridworld
from rl.envs.dilemmas import Cleanup, Harvest
from rl.envs.gridworld import BACK, CLEAN, FIRE, FORWARD, LEFT, RIGHT, STAY, TURN_LEFT, TURN_RIGHT

NORTH, EAST, SOUTH, WEST = range(4)


class Scene:
    """Digits in the drawing are agents. `copies` of it step together, each with its own chance."""

    def __init__(self, drawing, headings=None, kind=Harvest, copies=1):
        lines = drawing.split("/")
        places = sorted((s, r, c) for r, line in enumerate(lines) for c, s in enumerate(line) if s.isdigit())
        layout = "\n".join(lines).translate(str.maketrans("0123.", "PPPP "))
        self.rules, self.copies = kind(len(places), layout=layout), copies
        self.random = torch.Generator().manual_seed(0)
        self.state = self.rules.start(self.uniforms()) | {
            "cells": torch.tensor([[self.rules.cell(r, c) for _, r, c in places]] * copies),
            "headings": torch.tensor([headings or [NORTH] * len(places)] * copies),
        }

    def uniforms(self):
        return torch.rand(self.copies, self.rules.num_uniforms, generator=self.random)

    def step(self, *actions):
        self.state, rewards, ended = self.rules.advance(
            self.state, torch.tensor([actions] * self.copies), self.uniforms()
        )
        assert not ended.any()
        return rewards[0].tolist()

    def drawn(self, image=None):
        image = self.rules.global_state(self.state, None)[0] if image is None else image
        signs = dict(zip(gridworld._COLOURS, ".#arwfc0123", strict=False))
        return "/".join("".join(signs[tuple(pixel)] for pixel in line) for line in image.tolist())


@pytest.mark.parametrize(
    ("heading", "action", "after"),
    [
        (NORTH, FORWARD, ".0./.../..."),
        (NORTH, RIGHT, ".../..0/..."),
        (NORTH, BACK, ".../.../.0."),
        (NORTH, LEFT, ".../0../..."),
        (EAST, FORWARD, ".../..0/..."),
        (WEST, RIGHT, ".0./.../..."),
        (SOUTH, STAY, ".../.0./..."),
    ],
)
def test_moves_are_relative_to_the_heading(heading, action, after):
    scene = Scene(".../.0./...", [heading])
    assert (scene.step(action), scene.drawn(), scene.state["headings"].item()) == ([0], after, heading)


def test_turns_stay_in_place():
    scene = Scene("0.1", [NORTH, NORTH])
    scene.step(TURN_RIGHT, TURN_LEFT)
    assert (scene.drawn(), scene.state["headings"].tolist()) == ("0.1", [[EAST, WEST]])


@pytest.mark.parametrize(
    ("drawing", "actions"), [("0#1", (RIGHT, RIGHT)), ("01.", (RIGHT, STAY)), ("01.", (RIGHT, LEFT))]
)
def test_walls_edges_and_agents_block_a_move(drawing, actions):
    scene = Scene(drawing)
    scene.step(*actions)
    assert scene.drawn() == drawing


def test_of_two_who_want_one_cell_either_gets_it_and_its_apple():
    scene = Scene("0a1", copies=2000)
    _, rewards, _ = scene.rules.advance(scene.state, torch.tensor([[RIGHT, LEFT]] * 2000), scene.uniforms())
    assert rewards.sum(1).unique().tolist() == [1]
    assert rewards.mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.04)


def test_an_apple_pays_once():
    scene = Scene("0a")
    assert [scene.step(RIGHT), scene.step(STAY), scene.step(LEFT), scene.drawn()] == [[1], [0], [0], "0."]


def test_a_beam_is_five_long_and_three_wide_and_costs_one():
    scene = Scene("......../......../0......./......../........", [EAST])
    assert scene.step(FIRE) == [-1]
    assert scene.drawn() == "......../fffff.../0fffff../fffff.../........"
    scene.step(STAY)
    assert "f" not in scene.drawn()


def test_walls_and_agents_stop_a_beam_and_a_hit_costs_fifty():
    scene = Scene("..#.3./0.1.2./.a....", [EAST] * 4)
    assert scene.step(FIRE, STAY, STAY, STAY) == [-1, -50, 0, 0]
    assert scene.drawn() == "ff#.3./0f1.2./fffff."
    assert scene.state["apples"].all()
    assert Scene("0.1.2", [EAST, NORTH, WEST]).step(FIRE, STAY, FIRE) == [-1, -100, -1]


def test_agents_move_and_eat_before_the_beams():
    scene = Scene("0..../..1a./...../...2.", [EAST, SOUTH, NORTH])
    assert scene.step(FIRE, LEFT, STAY) == [-1, 1 - 50, 0]
    assert Scene("0..../..1../.....", [EAST, SOUTH]).step(FIRE, FORWARD) == [-1, 0]


@pytest.mark.parametrize(
    ("heading", "middle"), [(NORTH, ".a./.0#/1.."), (EAST, ".#./a0./..1"), (SOUTH, "..1/#0./.a.")]
)
def test_the_view_is_15_by_15_and_turns_with_the_agent(heading, middle):
    scene = Scene(".a./.0#/1..", [heading, NORTH])
    views = scene.rules.observe(scene.state)
    assert (views.shape, views.dtype) == ((1, 2, 15, 15, 3), torch.uint8)
    assert scene.drawn(views[0, 0, 6:9, 6:9]) == middle
    assert scene.drawn(views[0, 0]).count(".") == 225 - 4


@pytest.mark.parametrize(
    ("drawing", "chance"),
    [
        ("a..a0", 0),
        ("a.0/..a", 0),
        ("a.a0", 0.005),
        ("aa0/.a.", 0.02),
        ("aa0/aa.", 0.05),
        ("aaa0/aa../a...", 0.05),
    ],
)
def test_harvest_regrows_by_the_apples_within_two_cells(drawing, chance):
    scene = Scene(drawing, copies=40_000)
    scene.state["apples"][:, 0] = False
    scene.step(STAY)
    assert scene.state["apples"][:, 0].float().mean().item() == pytest.approx(chance, rel=0.2)


def test_no_apple_grows_under_an_agent():
    scene = Scene("0aaa/.aa.", copies=1000)
    scene.step(RIGHT)
    assert not scene.state["apples"][:, 0].any()


def test_cleaning_is_free_and_turns_the_first_waste_of_each_lane_into_river():
    scene = Scene(".rwww../0ww..../.1w..../wwwwwww", [EAST, NORTH], Cleanup)
    assert scene.step(CLEAN, STAY) == [0, 0]
    assert scene.drawn() == "cccww../0cw..../c1w..../wwwwwww"
    assert scene.step(FIRE, STAY) == [-1, -50]
    scene.step(STAY, STAY)
    assert scene.drawn() == ".rrww../0rw..../.1w..../wwwwwww"


@pytest.mark.parametrize(
    ("waste", "apples", "more_waste"), [(0, 0.05, 0.5), (3, 0.0125, 0.5), (4, 0, 0), (7, 0, 0)]
)
def test_cleanup_grows_apples_and_waste_by_the_density_of_waste(waste, apples, more_waste):
    scene = Scene("0aa" + "w" * waste + "r" * (10 - waste), kind=Cleanup, copies=20_000)
    assert not scene.state["apples"].any()
    scene.step(STAY)
    added = scene.state["waste"][:, waste:].float()
    assert scene.state["apples"].float().mean().item() == pytest.approx(apples, rel=0.15)
    assert added.mean(0).tolist() == pytest.approx([more_waste / (10 - waste)] * (10 - waste), rel=0.15)
    assert added.sum(1).max() <= 1
    assert scene.state["waste"][:, :waste].all()


@pytest.mark.parametrize(
    ("make", "shape", "actions", "counts"),
    [(dilemmas.harvest, (16, 38), 8, (155, 155, 0, 0)), (dilemmas.cleanup, (25, 18), 9, (103, 0, 119, 56))],
)
def test_the_maps_and_the_pettingzoo_api(make, shape, actions, counts):
    env = make(num_agents=7, render_mode="rgb_array")
    env.reset(seed=0)
    state = env._state
    assert (
        state["apples"].numel(),
        state["apples"].sum(),
        state["waste"].numel(),
        state["waste"].sum(),
    ) == counts
    assert (len(state["cells"].unique()), env.action_space("agent_6").n, env._rules.max_episode_steps) == (
        7,
        actions,
        1000,
    )
    assert env.state_space.contains(env.state())
    assert np.array_equal(env.render()[::16, ::16], env.state())
    assert env.state().shape == (*shape, 3)
    parallel_api_test(make(max_episode_steps=30), num_cycles=40)
    parallel_seed_test(lambda: make(max_episode_steps=30), num_cycles=40)


def test_agents_start_anywhere_and_face_any_way():
    rules = Harvest(2)
    state = rules.start(torch.rand(8000, rules.num_uniforms, generator=torch.Generator().manual_seed(0)))
    pairs = (4 * state["headings"][:, 0] + state["headings"][:, 1]).bincount()
    assert pairs.tolist() == pytest.approx([500] * 16, rel=0.2)
    assert state["cells"][:, 0].unique(return_counts=True)[1].tolist() == pytest.approx([800] * 10, rel=0.2)
