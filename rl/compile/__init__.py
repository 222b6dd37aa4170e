"""`compile`: the tracer, its guards, the generated C++ and CUDA graphs."""
