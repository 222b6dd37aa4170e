"""Types and plumbing that every other layer stands on."""
