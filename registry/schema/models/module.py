"""The base of a user's own policy, written as a plain Torch or Flax NNX module."""

from typing import Any, ClassVar, Self, get_args

import attrs

from registry.schema.fields import POSITIVE, at_most, operational, setting
from registry.schema.kinds import section
from registry.schema.models.interface import DTYPE, BackendName, CompileMode, PolicyConfig, Precision


@section
class ModuleConfig(PolicyConfig):
    """The base of a kind of model that is a plain `torch.nn.Module` or Flax NNX module. Subclass it under `@kind`.

    The module is built as `Module(config, data)`, and in Flax as `Module(config, data, rngs=rngs)`. `config` is this
    section, and `data` a `DataSpec`. It has two methods: `loss(batch)` gives a value for each row, and
    `predict(batch)` the normalised actions [rows, action_horizon, action_width].

    Attributes:
        on_torch: The Torch module's class, or a pointer to it such as "nets:ConvPolicy".
        on_jax: The same for a Flax NNX module. A kind has either, or both.
    """

    implementation = "trainers.models.module.family:PlainModule"
    offers = ("act", "imitate")
    on_torch: ClassVar[Any] = None
    on_jax: ClassVar[Any] = None

    dtype: Precision = setting("float32", DTYPE)
    image_size: int | None = setting(
        None, "Side of the square to which pictures are resized. None keeps their size.", POSITIVE, at_most(4096)
    )
    pytorch_compile_mode: CompileMode | None = operational(
        None, "How Torch compiles `loss` on a GPU, with CUDA graphs. None runs it uncompiled."
    )

    @property
    def backends(self) -> tuple[BackendName, ...]:
        return tuple(name for name in get_args(BackendName) if self.code_on(name))

    def tiny(self) -> Self:
        return attrs.evolve(self, dtype="float32")
