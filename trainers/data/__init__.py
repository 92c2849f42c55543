"""Turns a source of data into ordered, normalised samples."""
