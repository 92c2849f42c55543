"""Checks every episode's files, from their headers alone."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from robots.datasets import parquet, video
from robots.datasets.metadata import Episode, Metadata
from robots.errors import DataError, Findings, UserError, abridged

log = logging.getLogger(__name__)

_SPARE_FRAMES = 2  # recorders often leave a frame or two after the last row


def audit(metadata: Metadata, cameras: Iterable[str], findings: Findings) -> list[int]:
    """Report each file that is missing, a Git LFS pointer, cut short, or shorter than its episodes.

    Returns:
        The indices of the episodes in those files.
    """
    files: dict[tuple[str, str | None], list[Episode]] = defaultdict(list)
    videos = [key for key in cameras if metadata.features[key].dtype == "video"]
    if videos and metadata.episodes and not any(episode.clips for episode in metadata.episodes):
        raise DataError(f"{metadata.root} has video cameras, and no video_path in meta/info.json. Add it there.")
    for episode in metadata.episodes:
        files[episode.data_file, None].append(episode)
        for key in videos:
            files[episode.clips[key].file if key in episode.clips else "", key].append(episode)

    def problem_of(place: tuple[str, str | None]) -> str | None:
        (file, key), episodes = place, files[place]
        try:
            _check_table(metadata, file, episodes) if key is None else _check_video(metadata, file, key, episodes)
        except UserError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(8) as pool:
        problems = {
            place: problem for place, problem in zip(files, pool.map(problem_of, files), strict=True) if problem
        }
    findings.problems += problems.values()
    return sorted({episode.index for place in problems for episode in files[place]})


def _check_table(metadata: Metadata, file: str, episodes: Sequence[Episode]) -> None:
    with parquet.opened(metadata.root / file) as opened:
        rows = opened.metadata.num_rows
    if rows < (needed := sum(episode.length for episode in episodes)):
        raise DataError(
            f"{metadata.root / file} has {rows} rows, and its episodes should have {needed}. Copy it again."
        )


def _check_video(metadata: Metadata, file: str, key: str, episodes: Sequence[Episode]) -> None:
    if not file:
        indices = abridged([str(episode.index) for episode in episodes])
        raise DataError(f"{metadata.root / 'meta'} names no video of {key} for episode {indices}. Use another camera.")
    path = metadata.root / file
    num_frames, rate = video.measure(path)
    for episode in episodes:
        clip = episode.clips[key]
        available = num_frames - round(clip.start_seconds * rate)
        if clip.end_seconds is not None:  # some exports give the last frame's time, and not its end
            available = min(available, round((clip.end_seconds - clip.start_seconds) * rate) + 1)
        if available < episode.length:
            raise DataError(
                f"{path} has {max(0, available)} frames for episode {episode.index}, which has {episode.length} rows. "
                f"Copy it again."
            )
        if available > episode.length + _SPARE_FRAMES:
            log.warning(
                "%s has %d frames for the %d rows of episode %d. Row k is shown frame k, so they may be out of step.",
                *(path, available, episode.length, episode.index),
            )
