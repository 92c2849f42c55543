"""Connects the Torch processes that train together, and gathers values from them."""

import datetime
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist

from trainers.backends.on_torch.device import torch_device
from trainers.core.sharding import Meeting, Team

_PATIENCE = datetime.timedelta(days=1)  # the watchdog tells a hang, and says more about it


def join(meeting: Meeting, team: Team) -> None:
    on_gpu = torch.cuda.is_available()
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=_store(meeting, team),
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


def _store(meeting: Meeting, team: Team) -> dist.Store:
    if meeting.file:  # a TCP store asks the name server about its peers, even on loopback
        return dist.FileStore(meeting.file, team.size)
    # Left to itself, it would listen on every interface.
    listener = socket.create_server((meeting.host, meeting.port)).detach() if team.rank == 0 else None
    return dist.TCPStore(meeting.host, meeting.port, team.size, is_master=team.rank == 0, master_listen_fd=listener)
