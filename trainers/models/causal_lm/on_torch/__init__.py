"""Language models in Torch: the policy's update, and its sampler."""

from trainers.models.causal_lm.on_torch.learner import TorchLanguageLearner as learner  # noqa: N813

__all__ = ["learner"]
