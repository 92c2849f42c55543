"""A run's folder, and the loop that fills it.

The package can also be called: `trainers.runs(pattern)` finds runs.
"""

import importlib
import sys
from types import ModuleType
from typing import Any


class _Callable(ModuleType):
    def __call__(self, *patterns: Any, **options: Any) -> Any:
        return importlib.import_module("trainers.studies.listing").runs(*patterns, **options)


sys.modules[__name__].__class__ = _Callable
