"""Errors for mistakes that a user can mend. The command line prints these without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence

_SHOWN = 30


class UserError(Exception):
    """One or more problems, each stated with its cause and its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)

    @property
    def problems(self) -> tuple[str, ...]:
        """The message of each problem."""
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"{len(self.problems)} problems:", *(f"  - {problem}" for problem in self.problems[:_SHOWN])]
        return "\n".join(lines + [f"  and {len(self.problems) - _SHOWN} more."] * (len(self.problems) > _SHOWN))


class DataError(UserError):
    """A dataset, its statistics or a request is not what the robot or the model needs."""


class DamagedPictureError(DataError):
    """One picture of a recording does not decode, though its file is there. Training goes on without that sample."""


class Findings:
    """Gathers the problems of independent checks, so that they are reported together."""

    def __init__(self, error: type[UserError] = UserError) -> None:
        self._error = error
        self.problems: list[str] = []

    def add(self, problem: str) -> None:
        """Record a problem, stated with its cause and its fix."""
        self.problems.append(problem)

    @contextlib.contextmanager
    def check(self) -> Iterator[None]:
        """Record a `UserError` from the block and carry on after it."""
        try:
            yield
        except UserError as error:
            self.problems.extend(error.problems)

    def raise_if_any(self) -> None:
        """Raise all problems so far as one error, if there are any."""
        if self.problems:
            raise self._error(*dict.fromkeys(self.problems))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known words. Empty when none is near."""
    bare = {name.lstrip("-"): name for name in known}  # or else all flags would be alike in their dashes
    nearest = [bare[name] for name in difflib.get_close_matches(word.lstrip("-"), bare, n=3, cutoff=0.6)]
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def abridged(items: Sequence[str], limit: int = 6) -> str:
    return "; ".join(items[:limit]) + (f"; and {len(items) - limit} more" if len(items) > limit else "")


def printable(text: str) -> str:
    """Escape the control characters in a user's text, so that a terminal shows them and does not obey them."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
