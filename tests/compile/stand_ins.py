"""Ways to run a trace without a compiler or a GPU."""

import torch

from rl.agents import off_policy
from rl.compile import choice, cuda
from rl.compile.accelerator import Accelerator
from rl.ops import schedules


class Interpreted:
    """In a `Program`'s place: the operations one by one, as a GPU would run them."""

    def __init__(self, trace, iterations=1, builds=None):
        self._iterations = iterations
        before = [(tensor, tensor.untyped_storage().clone()) for tensor in trace.state.values()]
        streams = [(g, g.get_state()) for g in trace.generators()]
        self._run = cuda.runner(trace, inductor=False)
        self.outputs = [output.clone() for output in self._run()]
        for tensor, values in before:
            tensor.untyped_storage().copy_(values)
        for generator, state in streams:
            generator.set_state(state)

    def entry(self):
        return None

    def __call__(self):
        for _ in range(self._iterations - 1):
            self._run()
        for output, result in zip(self.outputs, self._run(), strict=True):
            output.copy_(result)
        return self.outputs


def without_a_gpu(monkeypatch, on_launch=lambda: None):
    """Runs take the path of CUDA graphs on the CPU. Running the trace stands in for its capture."""

    def captured(run, generators, graphs):
        def launch():
            on_launch()
            with torch.no_grad():
                return run()

        return launch

    monkeypatch.setattr(cuda, "captured", captured)
    monkeypatch.setattr(cuda, "warm_up", lambda run: run())
    monkeypatch.setattr(cuda, "holds", lambda devices: True)
    monkeypatch.setattr(choice, "chosen_accelerator", lambda *_: Accelerator(capture=True))
    for module in (schedules, off_policy):
        monkeypatch.setattr(module, "set_to", torch.Tensor.fill_)  # As on a GPU.
