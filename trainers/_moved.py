"""Keeps the module paths of earlier releases importable. Each warns, and gives the very module at its new place."""

import importlib
import importlib.machinery
import sys
import warnings
from types import ModuleType
from typing import Any

MOVED = {
    "trainers.algorithm": "trainers.runs.interface",
    "trainers.algorithms.grpo.rewards": "trainers.algorithms.rl.rewards",  # where trainers.grpo.rewards leads
    "trainers.backend": "trainers.backends.interface",
    "trainers.cluster": "trainers.launch.cluster",
    "trainers.grpo": "trainers.algorithms.grpo",
    "trainers.inference.serving.wire": "robots.wire",  # where trainers.serving.wire leads
    "trainers.language": "trainers.models.causal_lm",
    "trainers.lock": "trainers.runs.lock",
    "trainers.loop": "trainers.runs.loop",
    "trainers.openvla": "trainers.models.openvla",
    "trainers.pi0": "trainers.models.pi0",
    "trainers.placement": "trainers.backends.placement",
    "trainers.policy": "trainers.inference.policy",
    "trainers.preflight": "trainers.launch.preflight",
    "trainers.robot_grpo": "trainers.algorithms.robot_grpo",
    "trainers.run": "trainers.runs.run",
    "trainers.saver": "trainers.runs.saver",
    "trainers.serving": "trainers.inference.serving",
    "trainers.sharding": "trainers.core.sharding",
    "trainers.simulation": "trainers.inference.simulation",
    "trainers.supervised": "trainers.algorithms.supervised.training",
    "trainers.update": "trainers.backends.update",
    "trainers.watchdog": "trainers.system.watchdog",
}
"""The new path of each old one. The modules inside a package that has moved went with it."""


class _Redirect:
    """The finder and loader through which the import system reaches a moved module."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        package = name if name in MOVED else ".".join(name.split(".")[:2])
        if package not in MOVED:
            return None
        loader: Any = self  # importing importlib.abc, for its base classes, would slow every command
        return importlib.machinery.ModuleSpec(name, loader, loader_state=MOVED[package] + name.removeprefix(package))

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Put the moved module into `sys.modules`.

        An import returns what is there, so the empty `module` is thrown away.
        """
        assert module.__spec__ is not None
        old, new = module.__name__, module.__spec__.loader_state
        sys.modules[old] = importlib.import_module(new)
        warnings.warn(f"{old} is now {new}.", DeprecationWarning, stacklevel=2)


sys.meta_path.insert(0, _Redirect())
