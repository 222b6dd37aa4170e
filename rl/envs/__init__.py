"""Single envs: how they are made, saved and checked."""
