"""The lab's objective. It suits any Torch module that has `predict`."""

from torch.nn import functional as F


def huber(module, batch, settings):
    """Returns each row's loss, and further values of each row, whose means are logged under their names."""
    predicted, counts = module.predict(batch).float(), batch["action_mask"]
    losses = F.huber_loss(predicted, batch["actions"], reduction="none", delta=settings.delta)
    errors = (predicted - batch["actions"]).abs()
    return (losses * counts).mean(dim=(1, 2)), {"absolute_error": (errors * counts).mean(dim=(1, 2))}
