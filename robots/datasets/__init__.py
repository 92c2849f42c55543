"""Recordings of robots, and a reader of the LeRobot format that needs only pyarrow and PyAV."""

from robots.datasets.episodes import Episodes
from robots.datasets.layout import Layout, resolve_layout
from robots.datasets.metadata import Metadata, read_metadata
from robots.datasets.mixture import Mixture
from robots.datasets.reader import Dataset

__all__ = ["Dataset", "Episodes", "Layout", "Metadata", "Mixture", "read_metadata", "resolve_layout"]
