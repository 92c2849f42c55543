"""Keeps a run from falling back to the CPU on a machine whose GPU its framework cannot use."""

import os

from robots.errors import UserError
from trainers.system import host

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_NO_DEVICES = ("", "-1", "NoDevFiles")  # the last is Slurm's, for a job that has asked for no GPU


def check_cpu_is_meant(framework: str, cuda: int | None, install: str) -> None:
    """Raise a `UserError` if the machine has NVIDIA's driver and the user has not hidden its GPUs.

    Args:
        framework: The name of the framework, which has found no GPU.
        cuda: The major version of CUDA that it was built for, if any.
        install: How to get a build for CUDA.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (driver := host.nvidia_driver()) or visible in _NO_DEVICES:
        return
    if cuda is None:
        cause = f"It is installed without CUDA. {install}"
    elif int(driver.partition(".")[0]) < (oldest := _OLDEST_DRIVERS.get(cuda, 0)):
        cause = f"Its CUDA {cuda} needs driver {oldest} or newer. Update the driver, or install it for an older CUDA."
    else:
        chosen = f"CUDA_VISIBLE_DEVICES={visible} names one" if visible else "this job or container was given one"
        cause = f"Check with nvidia-smi that {chosen}, and that CUDA {cuda} supports the card."
    raise UserError(
        f"This machine has NVIDIA's driver {driver}, but {framework} finds no GPU. {cause} To train on the CPU, set "
        'CUDA_VISIBLE_DEVICES="".'
    )
