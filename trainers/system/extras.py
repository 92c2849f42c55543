"""Imports a library that only an extra installs."""

import importlib
from typing import Any

from robots.errors import UserError


def load(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {error.name}. Run `pip install '.[{extra}]'` in trainbook's clone.") from error
