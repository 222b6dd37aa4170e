"""Making the tensor-only steps fast."""
