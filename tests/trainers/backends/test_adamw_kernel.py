"""The optimizer's kernel beside Torch's AdamW. Without a GPU, run `tests/with-triton pytest -m kernel`."""

import pytest
import torch

import registry
from tests.helpers import needs_triton
from trainers.backends.on_torch import adamw
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.weights import halves, joined

pytestmark = [pytest.mark.slow, pytest.mark.kernel, needs_triton]


@pytest.mark.parametrize("ema_decay", [None, 0.9])
@pytest.mark.parametrize("halved", [False, True])
@pytest.mark.parametrize("weight_decay", [1e-10, 0.1])
def test_the_kernel_updates_as_torch_does(monkeypatch, halved, ema_decay, weight_decay):
    """As in an embedding, the rows have a gradient always, never, late or once, or only a momentum or a lagging EMA."""
    monkeypatch.setattr(adamw, "can_compile", bool)
    torch.manual_seed(0)
    with torch_device():
        plain = {group: torch.zeros(6, 2501) for group in ("gradient", "adam_mu", "adam_nu")}
        plain["params"], gradients = torch.randn(6, 2501), torch.randn(6, 6, 2501)
    gradients[:, 1] = gradients[:4, 2] = gradients[:2, 3] = gradients[3:, 3] = gradients[:, 4:] = 0
    plain["adam_mu"][4] = 1e-8
    if ema_decay is not None:
        plain["ema"] = plain["params"].clone()
        plain["ema"][5] += 1
    if halved:
        plain["params"], plain["low_bits"] = halves(plain["params"])
    fused = {group: tensor.clone() for group, tensor in plain.items()}
    settings = registry.AdamW(weight_decay=weight_decay)
    for compile_mode, parts in ((None, plain), ("default", fused)):
        update = adamw.update_of([parts], settings, ema_decay, compile_mode, records=torch.cuda.is_available())
        for count, gradient in enumerate(gradients, 1):
            parts["gradient"].copy_(gradient)
            update(count, 0.01 * (count - 1), 1 / count)  # at first, not even a decay moves a weight
        if halved:
            parts["params"] = joined(parts["params"], parts.pop("low_bits"))
    torch.testing.assert_close(fused, plain, rtol=1e-6, atol=1e-6)
