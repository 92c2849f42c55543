"""Connects the Torch processes that train together, and gathers values from them."""

import datetime
from collections.abc import Sequence

import torch
import torch.distributed as dist

from trainers.backends.on_torch.device import check_device, torch_device
from trainers.backends.on_torch.stores import store_for
from trainers.core.sharding import Meeting, Team

_PATIENCE = datetime.timedelta(days=1)  # the watchdog tells a hang, and says more about it


def join(meeting: Meeting, team: Team) -> None:
    check_device()  # or else this process would wait on gloo for the others, which use NCCL
    on_gpu = torch.cuda.is_available()
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store_for(meeting, team),
        rank=team.rank,
        world_size=team.size,
        timeout=_PATIENCE,
        device_id=torch.device("cuda", 0) if on_gpu else None,
    )


def gather(values: Sequence[float]) -> list[float]:
    own = torch.tensor(values, dtype=torch.float64, device=torch_device())
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return torch.cat(parts).tolist()
