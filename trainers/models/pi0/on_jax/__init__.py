"""The pi0 family in Flax NNX."""
