"""The pi0 family: pi0, pi0.5 and pi0-FAST. Only `on_torch` and `on_jax` need a framework."""
