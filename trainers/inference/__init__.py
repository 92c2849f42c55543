"""Runs a trained policy: from Python, in a server and in simulators."""
