"""A user's Flax module with all that makes a module hard to save, resume and shard."""

import jax
import jax.numpy as jnp
from flax import nnx

import registry


class Stateful(nnx.Module):
    def __init__(self, config, data, rngs):
        self.chunk, width = (config.action_horizon, data.action_width), config.width
        self.first = nnx.Linear(3 * len(data.cameras) + data.state_width, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.once, self.again = nnx.Linear(width, width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.again.kernel = self.once.kernel
        self.heads = nnx.List([nnx.Linear(width, config.action_horizon * data.action_width, rngs=rngs)])
        self.gain = nnx.Param(jnp.float32(1))
        self.fixed = nnx.Variable(jax.random.normal(rngs.params(), width) / 10)
        self.passes = nnx.BatchStat(jnp.int32(0))

    def predict(self, batch):
        colours = [(picture / 255).mean(axis=(1, 2)) for picture in batch["image"].values()]
        hidden = self.dropout(self.norm(self.first(jnp.concatenate([*colours, batch["state"]], axis=1))))
        hidden = hidden + self.again(jnp.tanh(self.once(hidden))) + self.fixed[...]
        return (self.gain[...] * self.heads[0](hidden)).reshape(-1, *self.chunk)

    def loss(self, batch):
        if not self.dropout.deterministic:
            self.passes = nnx.BatchStat(self.passes[...] + 1)
        return jnp.square(self.predict(batch) - batch["actions"])


@registry.kind("my_lab.flax_stateful")
class StatefulConfig(registry.ModuleConfig):
    on_jax = Stateful
    width: int = 16
    dropout: float = 0.1


cups = registry.LeRobotData(repo_id="./recordings/stack_cups")
model = StatefulConfig(action_horizon=20)
registry.register(registry.TrainConfig(name="flax_stateful", backend="jax", model=model, data=cups))
