"""`--model.dtype float8`: the rounding, the products, and a model that trains and is served with them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import registry
from robots.errors import UserError
from tests.helpers import needs_hopper, needs_triton, tiny, train
from tests.trainers.learners import IMITATION, imitate, pi0_blueprint
from tests.vectors import REFERENCE, read_arrays
from trainers import load_model
from trainers.backends import interface as backends
from trainers.backends.on_torch import fp8, stack
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.fp8 import Fp8Product, Scaled, keep_rounded, rounded
from trainers.backends.on_torch.fp8_mlp import gated_mlp
from trainers.backends.on_torch.layers import gelu
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape
from trainers.core.leaves import assemble
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.sizes import architecture_of


def spread_out(*shape):
    """Values whose sizes differ by many powers of ten, within rows and between them."""
    return torch.randn(shape) * (3 * torch.randn(shape)).exp() * (10 * torch.randn(*shape[:-1], 1)).exp()


def distance(found, wanted):
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def test_rounding_without_the_hardware_gives_the_numbers_of_e4m3():
    torch.manual_seed(0)
    matrix = torch.cat([spread_out(64, 512), torch.zeros(1, 512)]).bfloat16()
    values, scales = rounded(matrix, 1)
    assert torch.equal(values, (matrix / scales).to(torch.float8_e4m3fn).bfloat16())
    assert 128 <= values[:-1].abs().amax(dim=1).min() <= values.abs().max() <= 256


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(value):
    torch.manual_seed(0)
    product, rows = Fp8Product(torch.randn(32, 16)), torch.randn(3, 32)
    before, rows[1, 5] = product(rows), value
    assert not product(rows)[1].isfinite().any()
    assert torch.equal(product(rows)[::2], before[::2])


@pytest.mark.parametrize("widths", [(64, 48), (96, 32)])
def test_the_three_products_are_as_far_from_exact_as_their_operands(widths):
    torch.manual_seed(0)
    x, pair = torch.randn(4, 32, widths[0]).requires_grad_(), torch.randn(2, *widths).requires_grad_()
    error = torch.randn(4, 32, 2 * widths[1]) * (3 * torch.randn(4, 32, 1)).exp() * 1e-9
    ways = Fp8Product(pair)(x), x @ torch.cat([*pair], dim=1)
    found, wanted = ((y, *torch.autograd.grad(y, (x, pair), error)) for y in ways)
    errors = [distance(own.detach(), exact.detach()) for own, exact in zip(found, wanted, strict=True)]
    assert errors == pytest.approx([0.0375] * 3, rel=0.2)  # either operand is 2.65% off


@needs_triton
@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.parametrize(("members", "widths"), [(2, (256, 512)), (1, (512, 256))])
def test_the_kernel_adds_the_product_to_the_sum(members, widths):
    from trainers.backends.on_torch.fp8_kernel import add_product

    torch.manual_seed(0)
    with torch_device():
        x, dy = (
            Scaled(torch.randint(-3, 4, (150, width)).to(torch.float8_e4m3fn), torch.randint(3, (1, width)).exp2())
            for width in widths
        )
        total = torch.randint(100, (members, widths[0], widths[1] // members)).float()
    wanted = total + torch.stack((x.widened(torch.float64).T @ dy.widened(torch.float64)).chunk(members, dim=1))
    add_product(total, *x, *dy)
    assert torch.equal(total.double(), wanted)


@needs_triton
@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("trains", [False, True])
def test_the_fused_mlp_equals_its_plain_twin(monkeypatch, trains):
    # The interpreter loses the carry when it rounds up.
    monkeypatch.setattr("triton.runtime.interpreter._convert_float", lambda x, *_: x.astype(ml_dtypes.float8_e4m3fn))
    torch.manual_seed(0)
    with torch_device():
        x, error = torch.randn(2, 9, 256) * torch.randn(2, 9, 1).exp(), spread_out(2, 9, 256)
        weights = [(torch.randn(shape) / 16).requires_grad_(trains) for shape in ((2, 256, 512), (512, 256))]
    keep_rounded(products := torch.nn.ModuleList(map(Fp8Product, weights)), None, backward=True)

    def results(mlp):
        for weight in weights if trains else ():
            weight.total = torch.zeros_like(weight)
        y = mlp(x.requires_grad_(), *products)
        return [y, *torch.autograd.grad(y, x, error), *(own.total.flatten(-2) for own in weights if trains)]

    def plain(x, gate_up, down):
        opening, content = gate_up(x).chunk(2, dim=-1)
        return down(gelu(opening) * content)

    for found, wanted in zip(results(gated_mlp), results(plain), strict=True):
        assert ((found - wanted).double().norm(dim=-1) < 2**-7 * wanted.double().norm(dim=-1)).all()
    with torch.no_grad():
        x[0, 1, 5] = np.nan
        assert gated_mlp(x, *products).isfinite().all(dim=-1).flatten().tolist() == [True, False] + [True] * 16


@needs_hopper
@pytest.mark.parametrize("widths", [(512, 2048), (2048, 512)])
def test_the_card_multiplies_as_the_plain_twin_does(monkeypatch, widths):
    torch.manual_seed(0)
    x, error = (spread_out(77, width).bfloat16().cuda() for width in widths)
    pair = torch.randn(2, widths[0], widths[1] // 2).bfloat16().cuda().requires_grad_()

    def results(run):
        keep_rounded(product := Fp8Product(pair), None, backward=True)
        pair.total = torch.zeros_like(pair, dtype=torch.float32)
        y = run(product, x.requires_grad_())
        return y.detach().double(), torch.autograd.grad(y, x, error)[0].double(), pair.total.double().view(1, -1)

    on_card = results(torch.compile(Fp8Product.forward, fullgraph=True, dynamic=False))
    monkeypatch.setattr(fp8, "_has_products", lambda _: False)
    for found, wanted in zip(on_card, results(Fp8Product.forward), strict=True):
        assert ((found - wanted).norm(dim=1) < 2**-7 * wanted.norm(dim=1)).all()


def learner_and_batch(dtype="float8", weights=None, **options):
    checkpoint, given = Checkpoint(REFERENCE / "pi05"), read_arrays("pi05/vectors.npz")["in"]
    blueprint = pi0_blueprint(architecture_of(checkpoint)[0], "torch", dtype, **options)
    state = {"params": weights or checkpoint.weights}
    batch = flow_batch(given, given["noise"], given["time"], BatchShape.covering(given, 5), blueprint.architecture)
    return backends.load("torch").learner(blueprint, registry.AdamW(), None, state, 0), batch


def weights_of(learner, group="params"):
    held = {leaf.name: [learner.fetch(group, leaf, at)() for at in leaf.layers] for leaf in learner.blueprint.leaves}
    return lambda leaf: held[leaf.name]


def gradient(learner, batch):
    learner.accumulate(IMITATION, batch, 1)
    read = weights_of(learner, "gradient")
    return np.concatenate([assemble(leaf, read(leaf)).ravel() for leaf in learner.blueprint.leaves])


def test_the_gradient_is_near_that_of_bfloat16():
    assert 0.001 < distance(gradient(*learner_and_batch()), gradient(*learner_and_batch("bfloat16"))) < 0.05


def test_passes_and_evaluations_read_the_weights_of_the_last_update():
    learner, batch = learner_and_batch()
    before = learner.served.call("loss", batch)
    imitate(learner, [batch], 0.01, 1)
    fresh, _ = learner_and_batch(weights=weights_of(learner))
    served = backends.load("torch").network(
        pi0_blueprint(learner.blueprint.architecture, "torch", "float8", served=True), weights_of(learner)
    )
    np.testing.assert_array_equal(after := learner.served.call("loss", batch), fresh.served.call("loss", batch))
    assert distance(served.call("loss", batch), after) < 0.1 * distance(before, after)
    np.testing.assert_array_equal(gradient(learner, batch), gradient(fresh, batch))


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_layers_give_the_same_gradient(monkeypatch, recompute):
    plain = gradient(*learner_and_batch())
    compiled = torch.compile(stack._run, backend="aot_eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr(stack, "can_compile", lambda _: True)
    monkeypatch.setattr(stack, "compiled", lambda *_: compiled)
    torch.compiler.reset()
    assert distance(gradient(*learner_and_batch(recompute=recompute)), plain) < 0.01


def test_a_run_is_served_as_it_was_trained_unless_another_type_is_named(capsys):
    assert train("--model.dtype=float8", "--backend=jax")
    assert "pi0.5 in float8 runs on Torch only. Pass --backend torch" in capsys.readouterr().err
    assert train("--model.dtype=float8") == 0
    folder = "checkpoints/pi05_libero.tiny/x"
    assert load_model(folder).network._blueprint.fp8
    assert not load_model(folder, "torch", "bfloat16").network._blueprint.fp8
    with pytest.raises(UserError, match="runs on Torch only"):
        load_model(folder, "jax")


def test_other_families_refuse_float8():
    with pytest.raises(UserError, match="float8"):
        tiny("act_lerobot", "--model.dtype=float8")
