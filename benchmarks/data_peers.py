"""The peers' side of data.py, which runs this in their own environment. It prints a rate, without start-up time."""

import random
import sys
import time


class NumbersOnly:
    def __call__(self, sample: dict) -> dict:
        return {key: value for key, value in sample.items() if not isinstance(value, str)}


def statistics(repo_id: str) -> float:
    """Frames a second through openpi's dataset, transforms, loader and running statistics, as its script joins them."""
    import dataclasses

    import numpy as np
    from openpi import transforms
    from openpi.policies.aloha_policy import AlohaInputs
    from openpi.shared.normalize import RunningStats
    from openpi.training import config, data_loader

    entry = config.get_config("pi0_aloha_pen_uncap")
    data = dataclasses.replace(config.DataConfig(), repo_id=repo_id, action_sequence_keys=("action",))
    steps = [
        *entry.data.repack_transforms.inputs,
        AlohaInputs(),
        transforms.DeltaActions(transforms.make_bool_mask(6, -1, 6, -1)),
    ]
    dataset = data_loader.create_torch_dataset(data, entry.model.action_horizon, entry.model)
    loader = data_loader.TorchDataLoader(
        data_loader.TransformedDataset(dataset, [*steps, NumbersOnly()]),
        entry.batch_size,
        num_workers=entry.num_workers,
        num_batches=18,
    )
    running, times = {"state": RunningStats(), "actions": RunningStats()}, []
    for batch in loader:
        for key, stats in running.items():
            stats.update(np.asarray(batch[key]))
        times.append(time.perf_counter())
    return 16 * entry.batch_size / (times[-1] - times[1])


def samples(repo_id: str, decoder: str) -> float:
    """Random items a second of a `LeRobotDataset` with chunks of 50 actions, in one process."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata

    offsets = [step / LeRobotDatasetMetadata(repo_id).fps for step in range(50)]
    dataset = LeRobotDataset(repo_id, delta_timestamps={"action": offsets}, video_backend=decoder)
    rows = random.Random(0).choices(range(len(dataset)), k=301)
    dataset[rows.pop()]
    start = time.perf_counter()
    for row in rows:
        dataset[row]
    return len(rows) / (time.perf_counter() - start)


if __name__ == "__main__":
    print({"statistics": statistics, "samples": samples}[sys.argv[1]](*sys.argv[2:]))
