"""Ways to run a trace without a compiler or a GPU."""

from rl.compile import cuda


class Interpreted:
    """In a `Program`'s place: the operations one by one, as a GPU would run them."""

    def __init__(self, trace, iterations=1, inductor=False):
        self._iterations = iterations
        before = [(tensor, tensor.untyped_storage().clone()) for tensor in trace.state.values()]
        streams = [(g, g.get_state()) for g in trace.generators()]
        self._run = cuda.runner(trace, inductor)
        self.outputs = [output.clone() for output in self._run()]
        for tensor, values in before:
            tensor.untyped_storage().copy_(values)
        for generator, state in streams:
            generator.set_state(state)

    def __call__(self):
        for _ in range(self._iterations - 1):
            self._run()
        for output, result in zip(self.outputs, self._run(), strict=True):
            output.copy_(result)
        return self.outputs
