"""Array routines that are tuned for XLA, and independent of evolution."""
