"""Recordings in the LeRobot format, read with pyarrow and PyAV alone."""

from robots.datasets.layout import Layout, resolve_layout
from robots.datasets.metadata import Metadata, read_metadata
from robots.datasets.mixture import Mixture
from robots.datasets.reader import Dataset

__all__ = ["Dataset", "Layout", "Metadata", "Mixture", "read_metadata", "resolve_layout"]
