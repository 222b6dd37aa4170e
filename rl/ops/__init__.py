"""Tensor maths with no state of its own."""
