"""Holds, shards, compiles and updates any module, on Torch or on JAX. It knows no model and no loss."""
