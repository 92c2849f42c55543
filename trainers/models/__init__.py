"""Loads and converts weights, and fits a step into memory. Each family of models is a folder."""
