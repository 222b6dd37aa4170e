"""What `make_vec` builds: Gymnasium vector envs in this process, in threads or in child processes."""
