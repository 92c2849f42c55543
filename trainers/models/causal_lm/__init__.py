"""Causal language models: Qwen2, Qwen3 and Llama. Only `on_torch` needs a framework."""
