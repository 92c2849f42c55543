"""A user's own policy: a plain Torch or Flax NNX module behind `registry.ModuleConfig`."""
