"""Learners outside of a run."""

import registry
from trainers.algorithms.supervised.objective import models_own_loss
from trainers.backends import interface as backends
from trainers.backends.placement import Placement
from trainers.backends.update import update
from trainers.core.batch import BatchShape
from trainers.core.sharding import Team
from trainers.models.pi0.spec import FlowSpec

IMITATION = backends.Objective(models_own_loss, replayable=True)


def pi0_blueprint(architecture, backend, dtype, freeze=(), **options):
    """For a model of the pi0 family in any size."""
    model = registry.Pi0Config(dtype=dtype, freeze=freeze, pytorch_compile_mode=None)
    config = registry.TrainConfig(name="any", model=model)
    spec = FlowSpec(config=config, architecture=architecture, shape=BatchShape((), 0, 0))
    return spec.blueprint(backends.RunOptions(backend=backend, **options))


def one_device(name):
    backend = backends.load(name)
    return Placement(backend=backend, team=Team(), mesh=None, device=backend.device())


def imitate(learner, batches, learning_rate, max_norm):
    """One update on the model's own loss."""
    placement, weight = one_device(learner.blueprint.options.backend), 1 / len(batches)
    return update(learner, IMITATION, batches, placement, weight=weight, learning_rate=learning_rate, max_norm=max_norm)
