"""A saved policy as an ONNX model, checked against the policy itself."""

import copy
import logging
import re
import warnings
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn

from rl.core.errors import ManyfoldError
from rl.core.rows import Tensors
from rl.runs.saved_policy import SavedPolicy
from rl.state.probes import Probe, wrong_rows

_CHECKS = 256


class _Flat(nn.Module):
    """Takes the observation's leaves and then the carry, each [batch, ...]. Only a team has an agent axis."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        self.policy = saved.module
        self.dtypes = {name: _torch_dtype(kind) for name, kind in saved.spec.observation_dtypes.items()}
        self.carry = list(saved.module.initial_carry((1, saved.spec.num_agents)))
        self._team = saved.spec.team is not None
        self._actions = saved.spec.action_layout

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        fields = (field if self._team else field.unsqueeze(1) for field in inputs)
        step = {name: next(fields).to(dtype) for name, dtype in self.dtypes.items()}
        actions, carry = self.policy.act(step, dict(zip(self.carry, fields, strict=True)), None)
        return self.outputs(self.policy.env_actions(actions), carry)

    def outputs(self, actions: Tensor, carry: Tensors) -> tuple[Tensor, ...]:
        layout = self._actions
        parts = zip(layout.leaves, layout.unflattened(actions) if layout.nested else [actions], strict=True)
        outputs = *(part.to(_torch_dtype(leaf.space.dtype)) for leaf, part in parts), *carry.values()
        return outputs if self._team else tuple(output.squeeze(1) for output in outputs)


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _dotted(name: str) -> str:
    """observation['arm'][0] becomes observation.arm.0."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", name)


def _matches_on_real_steps(session: Any, like: dict[str, np.ndarray], flat: _Flat, probe: Probe) -> bool:
    """Compares the model with the policy on mid-episode steps from training, whose memory is not blank."""
    step, carry = probe["step"], probe["carry"]
    step = step | {"first": torch.zeros_like(step["first"]), "alive": torch.ones_like(step["first"])}
    fields = zip(
        like.items(), [*(step[name] for name in flat.dtypes), *map(carry.get, flat.carry)], strict=True
    )
    feed = {
        name: real.numpy().astype(kind.dtype).reshape(-1, *kind.shape[1:]) for (name, kind), real in fields
    }
    found = [torch.from_numpy(output) for output in session.run(None, feed)]
    wanted = list(flat.outputs(*flat.policy.advance(step, carry, None)[1:]))
    return wrong_rows(wanted, found, 1e-3) <= len(found[0]) // 100


def exported(saved: SavedPolicy) -> tuple[bytes, str]:
    """The model, and a description of its inputs and outputs."""
    spec = saved.spec
    space = (
        batch_space(spec.observation_space, spec.num_agents)
        if spec.team
        else copy.deepcopy(spec.observation_space)
    )
    space.seed(0)
    observations = [space.sample() for _ in range(_CHECKS)]
    columns = zip(*map(spec.layout.split, observations), strict=True)
    names = list(map(_dotted, spec.observation_fields))
    action_names = [_dotted(f"action{leaf.path}") for leaf in spec.action_layout.leaves]
    feed = {name: np.stack(column) for name, column in zip(names, columns, strict=True)}
    initial = saved.module.initial_carry((_CHECKS, spec.num_agents))
    carry = {f"carry.{name}": (kept if spec.team else kept[:, 0]).numpy() for name, kept in initial.items()}
    feed |= carry

    flat, examples = _Flat(saved).eval(), tuple(map(torch.from_numpy, feed.values()))
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        batch = torch.export.Dim("batch")
        program: Any = torch.onnx.export(
            flat,
            examples,
            input_names=list(feed),
            output_names=[*action_names, *(f"next_{name}" for name in carry)],
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            verbose=False,
        )
    program.model.doc_string = expects = f"Each row of its batch is {saved.expects}."
    model: bytes = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    actions, in_slots = session.run(action_names, feed), flat(*examples)[0]
    wrong = 0
    for row, observation in enumerate(observations):
        saved.reset()
        parts = [in_slots[row]] if spec.team else spec.action_layout.split(saved(observation))
        wrong += not all(
            np.allclose(a[row], b, rtol=1e-4, atol=1e-4) for a, b in zip(actions, parts, strict=True)
        )
    chooses = any(part.dtype.kind != "f" for part in actions) or spec.team  # Rounding can break a near tie.
    if wrong > (_CHECKS // 100 if chooses else 0):
        raise ManyfoldError(
            f"Nothing was written: the ONNX model acts otherwise on {wrong} of {_CHECKS} observations."
        )
    if saved.probe and not _matches_on_real_steps(session, feed, flat, saved.probe):
        raise ManyfoldError(
            "Nothing was written: the ONNX model acts otherwise on observations from training. It holds the "
            "policy's act and env_actions, so it lacks an advance of your own, and state outside the carry."
        )
    ends = (("input", session.get_inputs()), ("output", session.get_outputs()))
    lines = [f"  {kind} {end.name}: {end.type} {end.shape}" for kind, group in ends for end in group]
    return model, "\n".join(
        [*lines, expects, f"It matches the policy in onnxruntime on {_CHECKS} observations."]
    )
