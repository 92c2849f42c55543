"""Causal language models, as far as that needs no framework."""
