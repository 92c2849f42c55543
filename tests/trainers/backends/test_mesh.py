"""Learners on a mesh, beside one on a single device. Torch's ranks are processes, and JAX's devices are virtual."""

import contextlib
import functools
import math
import os
from pathlib import Path

import numpy as np
import pytest

import registry
from tests.trainers.learners import IMITATION, pi0_blueprint
from tests.vectors import REFERENCE, read_arrays
from trainers.backends import interface as backends
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape, join, split
from trainers.core.sharding import Meeting, Mesh, Team
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.sizes import architecture_of
from trainers.system.workers import Workers

pytestmark = pytest.mark.slow
ALONE = Team()
LIMITS = {
    ("jax", "bfloat16", True): 0.017,  # as far as bfloat16 is from float32: each program leaves out other roundings
    ("torch", "bfloat16", False): 2**-8,  # by layer, a matrix's gradient is rounded to bfloat16 before it is summed
    ("torch", "float8", False): 2**-8,
}


def two_steps(backend, dtype, team=ALONE, passes=1, **options):
    """What a learner holds and serves along the way. A process takes its share of four rows in so many `passes`."""
    checkpoint, given = Checkpoint(REFERENCE / "pi05"), read_arrays("pi05/vectors.npz")["in"]
    blueprint = pi0_blueprint(architecture_of(checkpoint)[0], backend, dtype, freeze=("vision",), **options)
    learner = backends.load(backend).learner(blueprint, registry.AdamW(eps=1), 0.5, {"params": checkpoint.weights}, 0)
    whole = flow_batch(given, given["noise"], given["time"], BatchShape.covering(given, 5), blueprint.architecture)
    first, second, *_ = split(whole, 1)

    def accumulate(weight, scales=(1, 2, 3, 4)):
        rows = [row._replace(velocity=by * row.velocity) for by, row in zip(scales, [first, second] * 2, strict=True)]
        for batch in split(split(join(rows), 4 // team.size)[team.rank], 4 // team.size // passes):
            learner.accumulate(IMITATION, batch, weight / passes)

    def held(group):
        slices = [learner.fetch(group, leaf, layer)() for leaf in blueprint.trained for layer in leaf.layers]
        return np.concatenate([own.ravel() for own in slices])

    start, found = held("params"), {}
    accumulate(0.5)
    found["half a gradient"] = held("gradient")
    accumulate(0.5)
    found["gradient"], found["norm"] = held("gradient"), learner.descend(0.05, 1e9)
    found["served loss"] = learner.served.call("loss", first)
    accumulate(1, scales=(1, 2, 3, math.nan))
    assert math.isnan(learner.descend(0.05, 1e9))
    accumulate(1)  # on the live weights, although the average was served
    found["second norm"], found["second served loss"] = learner.descend(0.05, 1e9), learner.served.call("loss", first)
    assert not np.allclose(found["served loss"], found["second served loss"], rtol=0.03)
    return found | {"change of the weights": held("params") - start, "change of the average": held("ema") - start}


def as_member(backend, dtype, mesh, mirrored, team):
    os.environ.update(JAX_NUM_CPU_DEVICES=str(mesh.devices), GLOO_SOCKET_IFNAME="lo")
    if team.size > 1:
        backends.load(backend).join(Meeting("127.0.0.1", 0, str(Path("meeting").absolute())), team)
    return two_steps(backend, dtype, team, mesh=mesh, mirrored=mirrored)


@pytest.mark.parametrize(
    ("backend", "dtype", "mesh", "mirrored"),
    [
        ("torch", "float32", Mesh(2, 2), True),
        ("torch", "float32", Mesh(1, 2), False),
        ("torch", "bfloat16", Mesh(1, 2), True),
        ("torch", "bfloat16", Mesh(1, 2), False),
        ("torch", "bfloat16", Mesh(2, 1), True),
        ("torch", "float8", Mesh(1, 2), True),
        pytest.param("torch", "float8", Mesh(1, 2), False, marks=pytest.mark.long),
        ("jax", "float32", Mesh(2, 2), True),
        pytest.param("jax", "float32", Mesh(2, 2), False, marks=pytest.mark.long),
        pytest.param("jax", "bfloat16", Mesh(2, 2), True, marks=pytest.mark.long),
        pytest.param("jax", "bfloat16", Mesh(2, 1), True, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_mesh_learns_and_serves_what_one_device_does(backend, dtype, mesh, mirrored):
    size = mesh.devices if backend == "torch" else 1
    with contextlib.closing(Workers(functools.partial(as_member, backend, dtype, mesh, mirrored), size)) as workers:
        calls = [workers.submit(Team(rank=rank, size=size)) for rank in range(size)]
        expected, results = two_steps(backend, dtype, passes=mesh.devices), [call.result(300) for call in calls]
    for found in results:
        errors = {name: np.linalg.norm(found[name] - own) / np.linalg.norm(own) for name, own in expected.items()}
        assert max(errors.values()) < LIMITS.get((backend, dtype, mirrored), 1e-4), errors


def test_without_shards_jax_exchanges_its_gradient_sums_in_their_buffers():
    checkpoint = Checkpoint(REFERENCE / "pi05")
    blueprint = pi0_blueprint(architecture_of(checkpoint)[0], "jax", "float32", mesh=Mesh(1, 1), mirrored=True)
    learner = backends.load("jax").learner(blueprint, registry.AdamW(), None, {"params": checkpoint.weights}, 0)

    def buffers():
        sums = (held if isinstance(held, list) else [held] for held in learner._group("gradient").values())
        return [array.unsafe_buffer_pointer() for arrays in sums for array in arrays]

    learner.discard()
    before = buffers()
    assert learner.norm("gradient", blueprint.trained) == 0
    assert buffers() == before
