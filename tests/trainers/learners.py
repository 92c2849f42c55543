"""Learners outside of a run."""

import attrs

import registry
from registry.schema.models.sizes import GEMMA_SIZES, VISION_SIZES
from tests.vectors import REFERENCE, read_arrays
from trainers.algorithms.supervised.objective import models_own_loss
from trainers.backends import interface as backends
from trainers.backends.placement import Placement
from trainers.backends.update import update
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape
from trainers.core.leaves import fresh_weights
from trainers.core.sharding import Team
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.sizes import architecture_of
from trainers.models.pi0.spec import FlowSpec

IMITATION = backends.Objective(models_own_loss, replayable=True)


def pi0_blueprint(architecture, backend, dtype, freeze=(), **options):
    """For a model of the pi0 family in any size."""
    model = registry.Pi0Config(dtype=dtype, freeze=freeze, pytorch_compile_mode=None)
    config = registry.TrainConfig(name="any", model=model)
    spec = FlowSpec(config=config, architecture=architecture, shape=BatchShape((), 0, 0))
    return spec.blueprint(backends.RunOptions(backend=backend, **options))


def tiny_pi05(dtype, **options):
    """A learner on Torch whose heads are wide enough for a GPU's kernels, and a batch."""
    architecture, given = architecture_of(Checkpoint(REFERENCE / "pi05"))[0], read_arrays("pi05/vectors.npz")["in"]
    sizes = {"vision": VISION_SIZES["tiny"], "language": GEMMA_SIZES["tiny"], "expert": GEMMA_SIZES["tiny"]}
    blueprint = pi0_blueprint(attrs.evolve(architecture, **sizes), "torch", dtype, **options)
    weights = {"params": fresh_weights(0, noise_for_zeros=True)}
    batch = flow_batch(given, given["noise"], given["time"], BatchShape.covering(given, 5), blueprint.architecture)
    return backends.load("torch").learner(blueprint, registry.AdamW(), None, weights, 0), batch


def one_device(name):
    backend = backends.load(name)
    return Placement(backend=backend, team=Team(), mesh=None, device=backend.device())


def imitate(learner, batches, learning_rate, max_norm):
    """One update on the model's own loss."""
    placement, weight = one_device(learner.blueprint.options.backend), 1 / len(batches)
    return update(learner, IMITATION, batches, placement, weight=weight, learning_rate=learning_rate, max_norm=max_norm)
