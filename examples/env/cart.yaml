_target_: cart.Cart  # Needs vec=gpu.
