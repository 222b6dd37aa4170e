"""One ring of rows, and two ways to sample it."""
