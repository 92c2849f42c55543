"""Prompts with their answers, for language models."""
