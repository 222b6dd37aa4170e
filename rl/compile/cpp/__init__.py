"""From a trace to C++ for this processor: lower its calls to kernels, fuse them, write them out, build.

A small network's update is hundreds of operations of under a microsecond each, so what counts is that nothing
stands between them: all shapes are fixed, and all memory is laid out ahead. A call with no rule here runs in
torch, on that same memory.
"""
