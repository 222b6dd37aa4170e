from rl.state.stream_lock import StreamLock as Turns

__all__ = ["Turns"]
