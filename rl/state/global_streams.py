from rl.state.random_streams import global_streams_kept as Kept

__all__ = ["Kept"]
