"""A user's module as algorithms and servers see it."""

from collections.abc import Sequence

import attrs

from trainers.backends.interface import Blueprint, RunOptions
from trainers.core.leaves import Leaf
from trainers.models.module import contract
from trainers.models.unprompted import UnpromptedSpec


@attrs.frozen(kw_only=True, slots=False)
class ModuleSpec(UnpromptedSpec):
    """The spec of a user's module.

    Its leaves are those that it had when it was built on `backend`, and fit no other.
    """

    backend: str
    table: Sequence[Leaf]

    @property
    def leaves(self) -> Sequence[Leaf]:
        return self.table

    @property
    def backends(self) -> Sequence[str]:
        return (self.backend,)

    def blueprint(self, options: RunOptions) -> Blueprint[contract.Arguments]:
        arguments = contract.Arguments(self.config.model, self.data)
        return contract.blueprint_of(arguments, options, self.config.seed, self.table)
