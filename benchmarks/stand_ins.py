"""Put random weights, a tokenizer and a dataset of the real shapes where `pi05_libero` looks for the real ones.

    export OPENPI_DATA_HOME=/scratch/openpi HF_LEROBOT_HOME=/scratch/lerobot
    python benchmarks/stand_ins.py
    train pi05_libero --exp-name x --num-train-steps 12

Both variables must be set, so that no stand-in lands in a real cache. The weights take 13.4 GB.
"""

import os
import sys
from pathlib import Path

import sentencepiece
import workload

import registry
from robots.datasets import Layout
from robots.datasets.generated import TASKS, generate_dataset
from robots.files import new_folder
from trainers.checkpoint.store import Entry, write_tree
from trainers.core.leaves import Leaf
from trainers.models.interface import family_of


def write_weights(folder: Path, config: registry.TrainConfig) -> None:
    def entry(leaf: Leaf) -> Entry:
        slices = dict(zip(leaf.layers, workload.random_weights(leaf), strict=True))
        return Entry(f"params/{leaf.name}", leaf, slices.__getitem__)

    leaves = family_of(config.model).outline(config).leaves
    with new_folder(folder.parent) as checkpoint:
        write_tree(checkpoint / folder.name, [entry(leaf) for leaf in leaves])


def write_tokenizer(path: Path) -> None:
    """With PaliGemma's special ids, and a token or two a word."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*TASKS, "Task: State: 0 1 2 3 4 5 6 7 8 9 -1; Action:"] * 20),
            model_writer=file,
            model_type="bpe",
            vocab_size=325,
            byte_fallback=True,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )


def write_all(cache: Path, datasets: Path) -> None:
    config = registry.get("pi05_libero")
    data = config.data
    layout = Layout(data.robot, data.cameras.by_slot(), data.state_keys, data.action_sequence_keys)
    write_tokenizer(cache / config.model.tokenizer.removeprefix("gs://"))
    generate_dataset(datasets / data.repo_id, layout, episodes=16, frames=150, image_size=256)
    write_weights(cache / config.weight_loader.params_path.removeprefix("gs://"), config)


def main() -> None:
    if not {"OPENPI_DATA_HOME", "HF_LEROBOT_HOME"} <= os.environ.keys():
        sys.exit(__doc__)
    write_all(Path(os.environ["OPENPI_DATA_HOME"]).absolute(), Path(os.environ["HF_LEROBOT_HOME"]))


if __name__ == "__main__":
    main()
