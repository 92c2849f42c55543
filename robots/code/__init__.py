"""Digests of a user's code, which change when what a class or a function does may have changed."""

from robots.code.digests import InFile, digest

__all__ = ["InFile", "digest"]
