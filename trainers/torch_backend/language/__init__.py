"""Language models in Torch: the policy's update, and its sampler."""

from trainers.torch_backend.language.learner import TorchLanguageLearner as learner  # noqa: N813

__all__ = ["learner"]
