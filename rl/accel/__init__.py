"""From a loss to a step: optimisers, and the precision of the products."""
