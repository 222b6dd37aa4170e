"""The loop and what serves it. It is handed its agent, envs and buffer, and imports none."""
