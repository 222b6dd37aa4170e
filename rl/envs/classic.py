"""Gymnasium's classic control tasks, batched in torch."""

import math
from typing import Any

import gymnasium
import torch
from torch import Tensor

from rl.core import checks
from rl.core.rows import Tensors
from rl.envs.batched import TorchEnv
from rl.envs.wrappers import Split

Advanced = tuple[Tensors, Tensor, Tensor]


class _Classic(TorchEnv):
    id: str

    def __init__(self, max_episode_steps: int | None = None) -> None:
        original = gymnasium.make(self.id)
        self.observation_space, self.action_space = original.observation_space, original.action_space
        limit = max_episode_steps or gymnasium.spec(self.id).max_episode_steps
        self.max_episode_steps = checks.whole("kwargs.max_episode_steps", limit)


def _wrap_angle(angles: Tensor) -> Tensor:
    return (angles + math.pi) % (2 * math.pi) - math.pi


class Pendulum(_Classic):
    id, num_uniforms = "Pendulum-v1", 2

    def __init__(self, max_episode_steps: int | None = None, g: float = 10.0) -> None:
        super().__init__(max_episode_steps)
        self._gravity = checks.number("kwargs.g", g)

    def start(self, uniforms: Tensor) -> Tensors:
        angle, speed = (2 * uniforms - 1).unbind(-1)
        return {"angle": math.pi * angle, "speed": speed}

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> Advanced:
        angle, speed, torque = state["angle"], state["speed"], actions[:, 0].clamp(-2, 2)
        costs = angle.square() + 0.1 * speed.square() + 0.001 * torque.square()
        speed = (speed + 0.05 * (1.5 * self._gravity * angle.sin() + 3 * torque)).clamp(-8, 8)
        # Gymnasium lets the angle grow without bound, which would lose precision in float32.
        state = {"angle": _wrap_angle(angle + 0.05 * speed), "speed": speed}
        return state, -costs, torch.zeros_like(costs, dtype=torch.bool)

    def observe(self, state: Tensors) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["speed"]], -1)


class CartPole(_Classic):
    id, num_uniforms = "CartPole-v1", 4
    _NAMES = ("position", "velocity", "angle", "spin")

    def start(self, uniforms: Tensor) -> Tensors:
        return dict(zip(self._NAMES, (0.1 * uniforms - 0.05).unbind(-1), strict=True))

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> Advanced:
        position, velocity, angle, spin = (state[name] for name in self._NAMES)
        total_mass, pole_mass, half_length, dt = 1.1, 0.1, 0.5, 0.02
        moment = pole_mass * half_length / total_mass
        sin, cos = angle.sin(), angle.cos()
        push = torch.addcmul((actions - 0.5) * (20 / total_mass), spin.square(), sin, value=moment)
        inertia = 4 / 3 * half_length - moment * cos.square()
        spin_change = torch.addcmul(9.8 * sin, cos, push, value=-1) / inertia
        acceleration = torch.addcmul(push, spin_change, cos, value=-moment)
        position, angle = position.add(velocity, alpha=dt), angle.add(spin, alpha=dt)
        moved = position, velocity.add(acceleration, alpha=dt), angle, spin.add(spin_change, alpha=dt)
        fallen = (position.abs() > 2.4) | (angle.abs() > math.radians(12))
        return dict(zip(self._NAMES, moved, strict=True)), torch.ones_like(angle), fallen

    def observe(self, state: Tensors) -> Tensor:
        return torch.stack([state[name] for name in self._NAMES], -1)


class Acrobot(_Classic):
    """The state is both angles and then both speeds. Masses, lengths and inertias are 1."""

    id, num_uniforms = "Acrobot-v1", 4

    def start(self, uniforms: Tensor) -> Tensors:
        return {"joints": 0.2 * uniforms - 0.1}

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> Advanced:
        joints, torque, dt = state["joints"], actions - 1.0, 0.2
        k1 = self._derivatives(joints, torque)  # One step of fourth-order Runge-Kutta.
        k2 = self._derivatives(joints + dt / 2 * k1, torque)
        k3 = self._derivatives(joints + dt / 2 * k2, torque)
        k4 = self._derivatives(joints + dt * k3, torque)
        inner, outer, inner_speed, outer_speed = (joints + dt / 6 * (k1 + 2 * (k2 + k3) + k4)).unbind(-1)
        speeds = inner_speed.clamp(-4 * math.pi, 4 * math.pi), outer_speed.clamp(-9 * math.pi, 9 * math.pi)
        high = -inner.cos() - (inner + outer).cos() > 1
        return (
            {"joints": torch.stack([_wrap_angle(inner), _wrap_angle(outer), *speeds], -1)},
            high.float() - 1,
            high,
        )

    @staticmethod
    def _derivatives(joints: Tensor, torque: Tensor) -> Tensor:
        inner, outer, inner_speed, outer_speed = joints.unbind(-1)
        sin, cos = outer.sin(), outer.cos()
        d1, d2 = 3.5 + cos, 1.25 + 0.5 * cos
        phi2 = 4.9 * (inner + outer).sin()
        phi1 = -sin * outer_speed * (0.5 * outer_speed + inner_speed) + 14.7 * inner.sin() + phi2
        outer_change = (torque + d2 / d1 * phi1 - 0.5 * inner_speed.square() * sin - phi2) / (
            1.25 - d2.square() / d1
        )
        return torch.stack([inner_speed, outer_speed, -(d2 * outer_change + phi1) / d1, outer_change], -1)

    def observe(self, state: Tensors) -> Tensor:
        inner, outer, *speeds = state["joints"].unbind(-1)
        return torch.stack([inner.cos(), inner.sin(), outer.cos(), outer.sin(), *speeds], -1)


class MountainCar(_Classic):
    id, num_uniforms = "MountainCar-v0", 1

    def start(self, uniforms: Tensor) -> Tensors:
        position = 0.2 * uniforms[:, 0] - 0.6
        return {"position": position, "velocity": torch.zeros_like(position)}

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> Advanced:
        state, arrived = self._drive(state, 0.001 * (actions - 1), goal=0.5)
        return state, torch.full_like(state["position"], -1), arrived

    @staticmethod
    def _drive(state: Tensors, push: Tensor, goal: float) -> tuple[Tensors, Tensor]:
        velocity = (state["velocity"] + push - 0.0025 * (3 * state["position"]).cos()).clamp(-0.07, 0.07)
        position = (state["position"] + velocity).clamp(-1.2, 0.6)
        velocity = velocity.where((position > -1.2) | (velocity > 0), 0.0)
        return {"position": position, "velocity": velocity}, (position >= goal) & (velocity >= 0)

    def observe(self, state: Tensors) -> Tensor:
        return torch.stack([state["position"], state["velocity"]], -1)


class MountainCarContinuous(MountainCar):
    id = "MountainCarContinuous-v0"

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> Advanced:
        state, arrived = self._drive(state, 0.0015 * actions[:, 0].clamp(-1, 1), goal=0.45)
        return state, 100.0 * arrived - 0.1 * actions[:, 0].square(), arrived


BY_ID = {env.id: env for env in (Pendulum, CartPole, Acrobot, MountainCar, MountainCarContinuous)}


class InParts(TorchEnv):
    """One of the tasks above inside `rl.envs.wrappers.Split`."""

    def __init__(self, id: str, entries: dict[str, list[int]], kwargs: dict[str, Any]) -> None:
        self._env, self._entries = BY_ID[checks.one_of("id", id, BY_ID)](**kwargs), entries
        self.observation_space = Split(gymnasium.make(id), entries).observation_space
        self.action_space, self.num_uniforms = self._env.action_space, self._env.num_uniforms
        self.max_episode_steps = self._env.max_episode_steps

    def start(self, uniforms: Tensor) -> Tensors:
        return self._env.start(uniforms)

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Any, ...]:
        return self._env.advance(state, actions, uniforms)

    def observe(self, state: Tensors) -> Tensors:
        whole = self._env.observe(state).unbind(-1)
        return {name: torch.stack([whole[at] for at in places], -1) for name, places in self._entries.items()}
