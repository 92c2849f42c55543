"""Launchers, which start a study's jobs on this machine, on Ray or on Slurm."""

from trainers.core.pointers import class_of
from trainers.studies.launchers.interface import Job, Launcher
from trainers.studies.launchers.resources import Resources

__all__ = ["Job", "Launcher", "Resources", "named"]

LAUNCHERS = {
    "local": "trainers.studies.launchers.local:Local",
    "ray": "trainers.studies.launchers.on_ray:OnRay",
    "slurm": "trainers.studies.launchers.slurm:Slurm",
}


def named(name: str) -> type[Launcher]:
    return class_of(LAUNCHERS[name], Launcher)
