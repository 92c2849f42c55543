"""A reward in a file of its own, written for verl's `custom_reward_function`."""

import asyncio
import functools
import inspect
import json
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from registry import places
from registry.schema import GRPO
from registry.user_code import blaming
from robots.errors import UserError, did_you_mean
from trainers.data.interface import Example

MAX_FILE_BYTES = 2**24

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@attrs.frozen(slots=False, eq=False)
class RewardFile:
    """Calls a function of a file as verl does.

    The file travels as text, and runs only in the processes that score. So it may hold what cannot be pickled, such as
    a client, and a worker on another node need not see it.
    """

    path: Path
    source: bytes = attrs.field(repr=False)
    name: str
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, algorithm: GRPO) -> Self:
        """Read the file that `algorithm.reward_file` names, without running it."""
        [(file, name)] = algorithm.code_functions
        path = Path(places.located(file)).expanduser().absolute()
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(
                f"{path} is not a file of at most {MAX_FILE_BYTES >> 20} MiB. Pass --algorithm.reward-file with the "
                "Python file of the reward."
            )
        return cls(path, path.read_bytes(), name, json.loads(algorithm.reward_kwargs or "{}"))

    def __call__(self, response: str, example: Example) -> Any:
        row, model = example.row, example.row.get("reward_model")
        truth = model.get("ground_truth") if isinstance(model, Mapping) else next(iter(example.answers), None)
        values = row.get("data_source"), response, truth, row.get("extra_info") or {}
        result = self.function(**dict(zip(_ARGUMENTS, values, strict=True)) | dict(self.kwargs))
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The function. The first use runs the file."""
        module = sys.modules["trainbook_reward"] = types.ModuleType("trainbook_reward")
        module.__file__ = str(self.path)
        sys.path.append(str(self.path.parent))
        with blaming(f"Running {self.path}"):
            exec(compile(self.source, self.path, "exec"), vars(module))
        if not callable(function := vars(module).get(self.name)):
            raise UserError(
                f"{self.path} has no function {self.name!r}.{did_you_mean(self.name, vars(module))} Pass "
                "--algorithm.reward-function with its name."
            )
        try:
            inspect.signature(function).bind(**dict.fromkeys([*_ARGUMENTS, *self.kwargs]))
        except TypeError as error:
            raise UserError(
                f"{self.name} in {self.path} is called with the keywords {', '.join([*_ARGUMENTS, *self.kwargs])}: "
                f"{error}. Give it those parameters, or pass the others in --algorithm.reward-kwargs."
            ) from None
        return function

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls, as an asynchronous client is bound to its first."""
        return asyncio.new_event_loop()
