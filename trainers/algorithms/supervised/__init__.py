"""Imitation of recorded actions."""
