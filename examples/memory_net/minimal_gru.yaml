_target_: minimal_gru.MinimalGRU
units: 64
