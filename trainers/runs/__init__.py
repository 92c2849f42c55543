"""The run folder, its lock, the training loop, saving, resuming, provenance and tracking."""
