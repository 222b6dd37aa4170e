"""What Harvest and Cleanup share: moving, eating, beams and the view, batched in torch.

A cell is an index into the flattened map. The map is padded, so that no view or beam can leave it.
"""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl.core import checks
from rl.core.errors import ArgumentError
from rl.core.rows import Tensors
from rl.envs.batched import TorchEnv

FORWARD, RIGHT, BACK, LEFT, STAY, TURN_RIGHT, TURN_LEFT, FIRE, CLEAN = range(9)
FLOOR, WALL, APPLE, RIVER, WASTE, FIRE_BEAM, CLEAN_BEAM, AGENT = range(8)
VIEW, BEAM_LENGTH = 7, 5  # In cells from the agent.
APPLE_REWARD, FIRE_REWARD, HIT_REWARD = 1.0, -1.0, -50.0

_COLOURS = [
    *((0, 0, 0), (128, 128, 128), (0, 220, 0), (60, 120, 190), (130, 100, 50)),
    *((255, 255, 0), (150, 255, 255)),
    *((255, 40, 40), (255, 0, 255), (255, 150, 0), (255, 255, 255), (150, 60, 255)),
    *((255, 160, 190), (30, 30, 255), (170, 0, 60), (0, 130, 120), (200, 220, 130)),
]


class Gridworld(TorchEnv):
    """`layout` has # for a wall, P for a place to start, a for an apple, r for river and w for waste.

    The state has `cells` and `headings` [env, agent] (0 is north, then clockwise), `apples` and `waste`
    for each cell that can hold one, and the cells that the last step's `fire` and `clean` beams crossed.
    """

    num_actions = FIRE + 1
    starts_with_apples = True

    def __init__(self, layout: str, num_agents: int, max_episode_steps: int) -> None:
        lines = layout.strip("\n").split("\n")
        if len({len(line) for line in lines}) > 1 or set("".join(lines)) - set("#Parw "):
            raise ArgumentError("layout must be lines of one length, made of #, P, a, r, w and spaces.")
        drawn = np.array([list(line) for line in lines])
        # Beyond the map all is wall, which is drawn as floor.
        signs = np.pad(drawn, VIEW, constant_values="_")
        self.height, self.width, stride = *drawn.shape, signs.shape[1]
        self._map = torch.arange(signs.size).view(signs.shape)[VIEW:-VIEW, VIEW:-VIEW].flatten()

        def marked(*wanted: str) -> Tensor:
            return torch.tensor(np.isin(signs, wanted).ravel())

        def cells(*wanted: str) -> Tensor:
            return torch.tensor(np.flatnonzero(np.isin(signs, wanted)))

        self._walls, self._spawns = marked("#", "_"), cells("P")
        self.apple_cells, self.river_cells = cells("a"), cells("r", "w")
        self._first_waste = marked("w")[self.river_cells]
        self._ground = (marked("#") * WALL + marked("r", "w") * RIVER).to(torch.uint8)

        count = checks.whole("num_agents", num_agents)
        if count > (most := min(len(self._spawns), len(_COLOURS) - AGENT)):
            raise ArgumentError(f"num_agents is {count}, and the map has room for {most}.")
        self.agents = tuple(f"agent_{number}" for number in range(count))
        self.max_episode_steps = checks.whole("max_episode_steps", max_episode_steps)
        self.observation_space = spaces.Box(0, 255, (2 * VIEW + 1, 2 * VIEW + 1, 3), np.uint8)
        self.state_space = spaces.Box(0, 255, (self.height, self.width, 3), np.uint8)
        self.action_space = spaces.Discrete(self.num_actions)
        # One draw for each start position (reused for the order of moves), one for each apple, two for the
        # waste.
        self.num_uniforms = len(self._spawns) + len(self.apple_cells) + 2

        self._steps = torch.tensor([-stride, 1, stride, -1])  # By heading.
        ahead, right = self._steps.view(4, 1, 1), self._steps.roll(-1).view(4, 1, 1)
        reach, lanes = torch.arange(-VIEW, VIEW + 1), torch.tensor([[-1], [0], [1]])
        self._views = (-reach.unsqueeze(-1) * ahead + reach * right).flatten(1)
        # The middle lane starts in front of the agent, and the other two beside it.
        self._beams = (torch.arange(BEAM_LENGTH) + (lanes == 0)) * ahead + lanes * right
        self._colours = torch.tensor(_COLOURS, dtype=torch.uint8)
        self._agent_codes = torch.arange(AGENT, AGENT + count, dtype=torch.uint8)
        self.stride = stride

    def cell(self, row: int, column: int) -> int:
        return (row + VIEW) * self.stride + column + VIEW

    def grown(self, apples: Tensor, waste: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Each apple cell's chance to grow, and the next waste. `uniforms` is [env, 2]."""
        raise NotImplementedError

    def start(self, uniforms: Tensor) -> Tensors:
        envs, count = len(uniforms), len(self.agents)
        drawn, places = uniforms[:, : len(self._spawns)].contiguous().sort(stable=True)
        no_beams = places.new_zeros(envs, count * 3 * BEAM_LENGTH)
        return {
            "cells": self._spawns[places[:, :count]],
            # Sorting leaves the draws' low bits uniform, so those give the headings.
            "headings": (drawn[:, :count] * 2**16).long() % 4,
            "apples": places.new_full(
                (envs, len(self.apple_cells)), self.starts_with_apples, dtype=torch.bool
            ),
            "waste": self._first_waste.expand(envs, -1),
            "fire": no_beams,
            "clean": no_beams,
        }

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        """Agents move, eat and fire their beams, and then apples and waste grow."""
        order, chances, for_waste = uniforms.split([len(self._spawns), len(self.apple_cells), 2], 1)
        headings = (state["headings"] + (actions == TURN_RIGHT).long() - (actions == TURN_LEFT).long()) % 4
        targets = state["cells"] + self._steps[(headings + actions) % 4] * (actions < STAY)
        cells = self._moved(
            state["cells"], targets, order[:, : len(self.agents)].contiguous().argsort(stable=True)
        )

        stands = cells.unsqueeze(-1) == self.apple_cells
        eaten, trodden = (stands & state["apples"].unsqueeze(1)).any(-1), stands.any(1)
        apples = state["apples"] & ~trodden

        fires, cleans = actions == FIRE, actions == CLEAN
        lanes = cells[..., None, None] + self._beams[headings]  # [env, agent, lane, distance]
        solid = self._walls.expand(len(cells), -1).scatter(1, cells, True)
        fire = self._crossed(lanes, fires, solid)
        hits = (fire.unsqueeze(1) == cells.unsqueeze(-1)).sum(-1)
        waste, clean = state["waste"], torch.zeros_like(fire)
        if self.num_actions > CLEAN:
            clean = self._crossed(lanes, cleans, solid.scatter(1, self.river_cells * waste, True))
            waste = waste & ~torch.zeros_like(solid).scatter(1, clean, True)[:, self.river_cells]

        growth, waste = self.grown(apples, waste, for_waste)
        apples = apples | ((chances < growth) & ~trodden)
        rewards = APPLE_REWARD * eaten + FIRE_REWARD * fires + HIT_REWARD * hits
        after = {"cells": cells, "headings": headings, "apples": apples, "waste": waste}
        return after | {"fire": fire, "clean": clean}, rewards, torch.zeros_like(fires[:, 0])

    def _moved(self, cells: Tensor, targets: Tensor, order: Tensor) -> Tensor:
        """Moves the agents one at a time, in a random order. A wall or an agent in the way cancels a move."""
        targets = cells.where(self._walls[targets], targets)
        for mover in order.split(1, 1):
            target = targets.gather(1, mover)
            taken = (cells == target).any(1, keepdim=True)
            cells = cells.scatter(1, mover, cells.gather(1, mover).where(taken, target))
        return cells

    def _crossed(self, lanes: Tensor, shoots: Tensor, solid: Tensor) -> Tensor:
        """The cells of each lane up to and including the first solid one, and 0 for the others."""
        stops = solid.gather(1, lanes.flatten(1)).view_as(lanes)
        reached = (stops.cumsum(-1) == stops) & shoots[..., None, None] & ~self._walls[lanes]
        return (lanes * reached).flatten(1)

    def _board(self, state: Tensors) -> Tensor:
        """What each cell shows. Masked writes go to cell 0, which lies in the padding."""
        board = self._ground.repeat(len(state["cells"]), 1)
        board = board.scatter(1, self.apple_cells * state["apples"], APPLE)
        board = board.scatter(1, self.river_cells * state["waste"], WASTE)
        board = board.scatter(1, state["clean"], CLEAN_BEAM).scatter(1, state["fire"], FIRE_BEAM)
        board[:, 0].fill_(FLOOR)  # An assignment would copy from a CPU scalar, which no capture can hold.
        return board.scatter(1, state["cells"], self._agent_codes.expand_as(state["cells"]))

    def observe(self, state: Tensors) -> Tensor:
        """Each agent is in the middle of its view, and faces its top."""
        seen = state["cells"].unsqueeze(-1) + self._views[state["headings"]]
        codes = self._board(state).gather(1, seen.flatten(1))
        return self._coloured(codes).view(*seen.shape[:2], 2 * VIEW + 1, 2 * VIEW + 1, 3)

    def global_state(self, state: Tensors, observations: Tensor) -> Tensor:
        """The whole map, north at the top."""
        return self._coloured(self._board(state)[:, self._map]).view(-1, self.height, self.width, 3)

    def _coloured(self, codes: Tensor) -> Tensor:
        return self._colours.index_select(0, codes.flatten().int())
