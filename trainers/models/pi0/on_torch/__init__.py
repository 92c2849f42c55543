"""The pi0 family in Torch."""
