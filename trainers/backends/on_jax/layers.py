"""The small modules that transformers are made of. Weights are cast to their input's type where they are used."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax import norms
from trainers.backends.on_jax.device import has_hopper_kernels
from trainers.backends.on_jax.sharded import gathered, is_spread
from trainers.backends.on_jax.stack import finished_together
from trainers.backends.on_jax.weights import Weight, Weights
from trainers.core.leaves import Scope


class Dense(nnx.Module):
    """`x @ kernel + bias` over the last `axes` axes of `x`."""

    def __init__(self, weights: Weights, axes: int = 1) -> None:
        self.kernel = weights["kernel"]
        self.bias = weights["bias"]
        self.axes = axes

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.kernel.applied_to(x, self.axes)
        bias = _at_each_token(self.bias, y)
        # cuBLAS adds the bias, if it comes as rows. Fused into what makes this gradient, the bias's would slow that.
        return finished_together((y.reshape(bias.shape) + bias).reshape(y.shape))


def side_by_side(layers: Sequence[Weights], axis: int) -> Weights:
    """A copy of the weights of `Dense` layers with one input, as one layer. Their outputs lie along that axis."""
    joined = {leaf: jnp.concatenate([own[leaf].read() for own in layers], axis) for leaf in ("kernel", "bias")}
    return Scope({leaf: Weight(own) for leaf, own in joined.items()})


class LayerNorm(nnx.Module):
    """Layer normalisation, computed in float32."""

    def __init__(self, weights: Weights) -> None:
        self.scale = weights["scale"]
        self.bias = weights["bias"]

    def __call__(self, x: jax.Array) -> jax.Array:
        if norms.are_wanted():
            return norms.layer_norm(x, self.scale.read(), self.bias.read(), 1e-6)
        wide = x.astype(jnp.float32)
        normed = (wide - wide.mean(axis=-1, keepdims=True)) * jax.lax.rsqrt(wide.var(axis=-1, keepdims=True) + 1e-6)
        scale, bias = (_at_each_token(weight, wide).reshape(x.shape) for weight in (self.scale, self.bias))
        return (normed * scale + bias).astype(x.dtype)


def _at_each_token(weight: Weight, x: jax.Array) -> jax.Array:
    """Broadcast a weight to [tokens, width].

    Its gradient is summed in float32, and by sample first: one long sum uses few cores.
    """
    row = gathered(weight.read()).ravel()
    samples = finished_together(jnp.broadcast_to(row, (len(x), 1, row.size)))
    return jnp.broadcast_to(samples, (len(x), x[0].size // row.size, row.size)).reshape(-1, row.size).astype(x.dtype)


class Attention(nnx.Module):
    """Dot-product attention, through cuDNN's fused kernel where that can be used."""

    def __init__(self, blueprint: Blueprint) -> None:
        # In deterministic mode, XLA crashes on a program that has cuDNN's backward pass twice: openxla/xla#46500.
        self.may_fuse = not blueprint.options.deterministic
        self.has_kernel = has_hopper_kernels(blueprint)

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        *,
        length: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Attention of queries [B, T, N, H] over keys and values [B, S, K, H].

        Args:
            length: int32 [B]. Only so many leading keys are seen.
            mask: bool [B, T, S], for the few queries that need more than a length. No fused kernel is used with it.
        """
        fused = self.may_fuse and mask is None and _has_fused_attention(query.shape[-1], query.dtype)
        if fused and self.has_kernel and length is not None and not is_spread():
            from trainers.backends.on_jax import shared_keys

            if shared_keys.suits(query, key):
                return shared_keys.attend(query, key, value, length)
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            mask=None if mask is None else mask[:, None],
            key_value_seq_lengths=length,
            implementation="cudnn" if fused else "xla",
        )


@functools.cache
def _has_fused_attention(head_dim: int, dtype: jnp.dtype) -> bool:
    """Whether cuDNN has a kernel on this card: heads of 256, for one, need Hopper."""
    if jax.default_backend() != "gpu" or dtype != jnp.bfloat16:
        return False
    probe = jax.ShapeDtypeStruct((1, 128, 1, head_dim), dtype)
    try:
        jax.eval_shape(jax.grad(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn").sum()), probe)
    except (NotImplementedError, RuntimeError):
        return False
    # JAX's own check lets through cards before Ampere, and wide heads on Blackwell, where cuDNN has no backward pass.
    generation = int(jax.local_devices()[0].compute_capability.partition(".")[0])
    return generation == 9 or (generation >= 8 and head_dim <= 128)
