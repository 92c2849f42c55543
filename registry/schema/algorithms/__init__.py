"""The kinds of algorithm."""
