"""The prefix's attention in Pallas beside plain attention. Without a GPU it is interpreted, and lowered for one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.trainers.pallas import interpret, needs_hopper, on_a_cpu
from trainers.backends.on_jax import shared_keys

pytestmark = pytest.mark.slow


def attention(query, key, value, length, **how):
    return jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=length, **how)


def inputs_for(lengths, tokens, dtype):
    """For eight heads that share their keys: queries, keys, values, the lengths and the result's gradient."""
    rng = np.random.default_rng(0)
    drawn = (rng.standard_normal((len(lengths), tokens, heads, 256)) for heads in (8, 1, 1, 8))
    query, key, value, error = (jnp.asarray(own, jnp.bfloat16).astype(dtype) for own in drawn)
    return 2 * query, key, value, jnp.asarray(lengths), error


def seen_and_gradients(attend, query, key, value, length, error):
    seen, pull_back = jax.vjp(lambda *own: attend(*own, length), query, key, value)
    return [own.astype(jnp.float32) for own in (seen, *pull_back(error))]


@pytest.fixture
def without_cudnn(monkeypatch):
    def with_log_totals(*inputs):
        seen, log_totals = attention(*inputs, return_residual=True)
        return seen, log_totals.mT.astype(jnp.float32)

    monkeypatch.setattr(shared_keys, "_with_log_totals", with_log_totals)


@on_a_cpu
def test_the_kernel_has_the_gradients_of_plain_attention(without_cudnn, monkeypatch):
    interpret(monkeypatch)
    inputs = inputs_for([72, 65, 3], 72, jnp.float32)
    kernel, plain = (seen_and_gradients(way, *inputs) for way in (shared_keys.attend, attention))
    for own, wanted in zip(kernel, plain, strict=True):
        assert np.linalg.norm(own - wanted) <= 1e-5 * np.linalg.norm(wanted)


@on_a_cpu
def test_this_jax_can_lower_the_kernel_for_a_card(without_cudnn):
    traced = jax.jit(functools.partial(seen_and_gradients, shared_keys.attend)).trace(
        *inputs_for([530], 536, "bfloat16")
    )
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 1


@needs_hopper
@pytest.mark.parametrize("lengths", [[536, 529, 280], [849]])
def test_in_bfloat16_the_kernel_is_as_near_to_float32_as_cudnn(lengths):
    def run(attend, dtype):
        tokens = max(lengths) + -max(lengths) % 8
        return jax.jit(seen_and_gradients, static_argnums=0)(attend, *inputs_for(lengths, tokens, dtype))

    with jax.default_matmul_precision("highest"):
        exact = run(attention, jnp.float32)
    ways = shared_keys.attend, functools.partial(attention, implementation="cudnn")
    for wanted, own, other in zip(exact, *(run(way, jnp.bfloat16) for way in ways), strict=True):
        assert 0 < np.linalg.norm(own - wanted) < 1.1 * np.linalg.norm(other - wanted)
