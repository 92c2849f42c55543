"""The chain of runs that have led to some weights. It travels in checkpoints, and in converted copies."""

from pathlib import Path

from robots.errors import UserError
from robots.files import read_json
from trainers.checkpoint.folder import CONFIG, Checkpoint
from trainers.checkpoint.manifest import Link
from trainers.checkpoint.names import is_checkpoint
from trainers.system.redaction import redact

FILE_NAME = "lineage.json"


def of(folder: Path) -> list[Link]:
    """The links up to the weights in `folder`, oldest first. Empty for weights that trainbook knows nothing of."""
    if (file := folder / FILE_NAME).is_file():
        if not (isinstance(links := read_json(file), list) and all(isinstance(link, dict) for link in links)):
            raise UserError(f"{file} is damaged. Copy the folder again.")
        return links
    if not is_checkpoint(folder) or (manifest := Checkpoint(folder).manifest) is None:
        return []
    *earlier, own = manifest.get("lineage") or _from_config(folder, manifest.get("data_fingerprint", ""))
    return [*earlier, own | {"step": manifest["step"]}]


def _from_config(folder: Path, data_fingerprint: str) -> list[Link]:
    """As much as a checkpoint of release 0.1.0 tells."""
    config = read_json(folder / CONFIG)
    data, source = config["data"], config["weight_loader"]["params_path"]
    recordings = [data["repo_id"], *data["extra_repo_ids"]] if data.get("repo_id") else data.get("train_files", [])
    datasets = [] if config["algorithm"]["type"] == "robot_grpo" else recordings
    own = Link(run=f"{config['name']}/{config['exp_name']}", datasets=datasets, data_fingerprint=data_fingerprint)
    return [Link(source=redact(source)), own] if source else [own]
