"""Many runs together: sweeps, searches and their reports."""
