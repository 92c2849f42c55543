"""What a job asks of its launcher, from flags and from the project's profiles."""

import re
from typing import Annotated, Any, Literal, Self

import attrs
import cattrs
import tyro

from registry import project
from robots.errors import UserError, did_you_mean

_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,6})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)


@attrs.frozen
class Resources:
    """Where jobs run, and what each asks for.

    Attributes:
        launcher: What starts the jobs.
        profile: A table [tool.trainbook.profiles.NAME] of pyproject.toml with any of these values. Flags win over it.
        gpus: The GPUs of a job, on each of its nodes.
        nodes: Slurm's nodes for a job.
        time: Slurm's time limit, such as 90, 12:00:00 or 2-00. A job that reaches it saves, and queues itself again.
        partition: Slurm's partition.
        account: Slurm's account.
        cpus: Slurm's cores on each node.
        memory: Slurm's memory on each node, such as 200G.
        setup: A line of shell that a Slurm job runs first, such as "module load cuda". It can be repeated.
        sbatch: Any other option of sbatch, as in --sbatch=qos=high. It can be repeated.
    """

    launcher: Literal["local", "ray", "slurm"] | None = None
    profile: str | None = None
    gpus: int | None = None
    nodes: int | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    cpus: int | None = None
    memory: str | None = None
    setup: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    sbatch: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()

    def resolved(self, default_launcher: str) -> Self:
        """These values over those of the profile, checked."""
        given = {name: value for name, value in attrs.asdict(self, recurse=False).items() if value not in (None, ())}
        values: dict[str, Any] = {"launcher": default_launcher, **self._of_profile(), **given}
        found = type(self)(**values)
        if small := [name for name in ("nodes", "cpus", "gpus") if values.get(name, 1) < (name != "gpus")]:
            raise UserError(f"--{small[0]} cannot be {values[small[0]]}. Give a larger number.")
        if found.launcher != "slurm" and (idle := sorted(given.keys() - {"launcher", "profile", "gpus"})):
            raise UserError(f"--{idle[0]} is for Slurm. Pass --launcher slurm too.")
        if found.time is not None and not found.seconds:
            raise UserError(
                f"--time cannot be {found.time!r}. Write M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, as for sbatch."
            )
        return found

    @property
    def seconds(self) -> int | None:
        """The time limit. None if there is none, or if it has none of Slurm's forms."""
        if not (match := _TIME.fullmatch(self.time or "")):
            return None
        days, *parts = match.groups()
        numbers = [int(part) for part in parts if part]
        units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))

    def _of_profile(self) -> dict[str, Any]:
        if self.profile is None:
            return {}
        profiles = found.profiles if (found := project.find()) else {}
        if not isinstance(table := profiles.get(self.profile), dict):
            hint = did_you_mean(self.profile, profiles)
            raise UserError(f"pyproject.toml has no table [tool.trainbook.profiles.{self.profile}].{hint}")
        table = {
            key: [own] if key in ("setup", "sbatch") and isinstance(own, str) else own for key, own in table.items()
        }
        try:
            profile = cattrs.Converter(forbid_extra_keys=True).structure(table, Resources)
        except cattrs.BaseValidationError as error:
            known = ", ".join(attrs.fields_dict(Resources))
            problems = "; ".join(cattrs.transform_error(error, self.profile)).replace("unknown error", "invalid value")
            raise UserError(f"A profile in pyproject.toml is wrong: {problems}. Its keys are {known}.") from None
        return {key: getattr(profile, key) for key in table}
