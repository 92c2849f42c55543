"""Downloads from the Hugging Face Hub, or from the mirror that `HF_ENDPOINT` names."""

import contextlib
import glob
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from trainers.system.assets.sources import AssetError, is_offline, not_here

log = logging.getLogger(__name__)

_FORMAT_TAGS = ("v3.0", "v2.1", "v2.0")  # lerobot reads these, and `main` may be anything


def resolve_model_files(
    repo_id: str, revision: str | None, path: str, only: Sequence[str] = (), *, fetch: bool
) -> Path | None:
    """Return the file or folder `path` of a repository from the Hub's cache, downloading it if `fetch`."""
    if not fetch and not is_offline():
        return None
    import huggingface_hub

    inside = f"{glob.escape(path)}/" if path else ""
    patterns = [inside + pattern for pattern in only] or ([glob.escape(path), f"{inside}*"] if path else None)
    with _asking_for(f"{repo_id} at the revision {revision}" if revision else repo_id):
        snapshot = huggingface_hub.snapshot_download(
            repo_id.removeprefix("datasets/"),
            repo_type="dataset" if repo_id.startswith("datasets/") else None,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=f"{inside}*/*" if only else "*train_state/*",
            local_files_only=is_offline(),
        )
    if not (found := Path(snapshot) / path).exists():
        raise AssetError(f"The Hub repository {repo_id} has no {path}. Name the place as hf://{repo_id}/PATH.")
    return found


def cached_datasets(cache: Path, repo_id: str, revision: str | None) -> list[Path]:
    """Return the snapshots of a dataset that a recent lerobot has downloaded into `cache`."""
    repository = cache / f"datasets--{repo_id.replace('/', '--')}"
    references = [repository / "refs" / name for name in ([revision] if revision else [*_FORMAT_TAGS, "main"])]
    return [repository / "snapshots" / reference.read_text().strip() for reference in references if reference.is_file()]


def download_dataset(repo_id: str, revision: str | None, destination: Path) -> Path:
    """Download a dataset, continuing an interrupted attempt. `destination` appears only at the end."""
    import huggingface_hub

    partial = destination.with_name(f"{destination.name}.partial")
    with _asking_for(f"the dataset {repo_id} (which is not at {destination})"):
        if revision is None:
            references = huggingface_hub.list_repo_refs(repo_id, repo_type="dataset")
            names = {reference.name for reference in (*references.tags, *references.branches)}
            revision = next((tag for tag in _FORMAT_TAGS if tag in names), "main")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(destination.with_name(f"{destination.name}.lock")):
            if not destination.exists():
                log.info("Downloading the dataset %s at %s to %s.", repo_id, revision, destination)
                # The client takes a folder that is not empty for the dataset when the Hub does not answer.
                commit = huggingface_hub.dataset_info(repo_id, revision=revision).sha
                tree = huggingface_hub.list_repo_tree(repo_id, repo_type="dataset", revision=commit, recursive=True)
                sizes = {partial / entry.path: entry.size for entry in tree if hasattr(entry, "size")}
                huggingface_hub.snapshot_download(repo_id, repo_type="dataset", revision=commit, local_dir=partial)
                if lacking := [
                    file for file, size in sizes.items() if not file.is_file() or file.stat().st_size != size
                ]:
                    raise OSError(
                        f"{len(lacking)} of its {len(sizes)} files have not arrived whole, such as {lacking[0]}."
                    )
                partial.rename(destination)
    return destination


@contextlib.contextmanager
def _asking_for(what: str) -> Iterator[None]:
    """Turn a failure of the Hub's client into an `AssetError` that names `what` and the fix."""
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.RepositoryNotFoundError as error:
        raise AssetError(
            f"{constants.ENDPOINT} does not give us {what}. Check the name; if it is private or gated, run "
            f"`hf auth login`. If you meant a folder, start its path with ./"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise AssetError(
            f"{constants.ENDPOINT} does not have the revision asked of {what}. Correct --weight-loader.revision or "
            "--data.revision, or pass None to take the default."
        ) from error
    except Exception as error:  # the client raises those of whichever HTTP library its version uses
        if is_offline():
            raise not_here(what, constants.HF_HUB_CACHE) from error
        cause = str(error).strip().partition("\n")[0]
        raise AssetError(
            f"Cannot download {what} from {constants.ENDPOINT}: {cause} Run the command again to continue, name a "
            f"mirror in HF_ENDPOINT, or give a local path."
        ) from error
