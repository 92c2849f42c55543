"""Code that breaks its contract gets one clear error, before the run's folder is made."""

from pathlib import Path

import pytest

from tests.extensions.lab import refusal, train, train_line
from trainers.cli import main

TORCH, FLAX = ("experiments.py", "conv"), ("flax_twin.py", "flax_conv")
LOSS = "    def loss(self, batch):\n"
CHUNK = "        self.chunk ="


def edit(file, *changes):
    text = Path(file).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path(file).write_text(text)


@pytest.mark.parametrize(
    ("where", "changes", "message"),
    [
        (TORCH, ("def loss", "def lose"), "ConvPolicy lacks the method loss"),
        (TORCH, (".unflatten(1, self.chunk)", ""), "predict must return actions [rows, action_horizon, action_width]"),
        (TORCH, ("mean(dim=(1, 2))", "mean()"), "loss must return a value for each row"),
        (TORCH, ("mean(dim=(1, 2))", "mean().item()"), "It returned no array"),
        (TORCH, ("mean(dim=(1, 2))", "mean(dim=(1, 2)).detach()"), "ConvPolicy.loss has no gradient"),
        (TORCH, ("4 * config.width", "5 * config.width"), "ConvPolicy.predict raised RuntimeError at {}:17"),
        (TORCH, ('batch["state"]', 'batch["actions"][:, 0]'), "ConvPolicy.predict raised KeyError at {}:17"),
        (TORCH, ("self, config, data", "self, config"), "ConvPolicy(config, data) raised TypeError"),
        (TORCH, ("(nn.Module)", ""), "ConvPolicy must be a torch.nn.Module"),
        (TORCH, ("    def predict", "        self.requires_grad_(False)\n\n    def predict"), "no weights to train"),
        (TORCH, ("on_torch = ConvPolicy", "pass"), "Set on_torch or on_jax"),
        (TORCH, ("on_torch = ConvPolicy", 'on_torch = "nets:Conv"'), "'nets:Conv' cannot be loaded"),
        (TORCH, ('backend="torch"', 'backend="jax"'), "runs on Torch only. Pass --backend torch"),
        (FLAX, ("def predict", "def guess"), "FlaxPolicy lacks the method predict"),
        (FLAX, ("data, rngs)", "data)"), "FlaxPolicy(config, data, rngs=rngs) raised TypeError"),
        (FLAX, ('"actions"]).mean(axis=(1, 2))', '"actions"]).mean()'), "loss must return a value for each row"),
        (FLAX, (LOSS, f"{LOSS}        assert batch['state'].sum()\n"), "loss raised TracerBoolConversionError at {}:"),
    ],
)
def test_a_module(repository, capsys, where, changes, message):
    repository(where[0])
    edit(where[0], *changes)
    assert message.format(Path(where[0]).absolute()) in refusal(capsys, where[1])


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("npz_episodes.py", ("(trainers.DataSource)", ""), "must be a subclass of trainers.data.interface.DataSource"),
        ("npz_episodes.py", ("def open", "def load"), "NpzSource lacks the method open"),
        ("npz_episodes.py", ("return NpzEpisodes", "return [] or 7 or "), "must give robots.datasets"),
        ("npz_episodes.py", ("camera)[frame]", "camera)[frame] / 255"), "must be uint8 [height, width, 3]"),
        ("npz_episodes.py", ("states, actions, tasks)", "states, tasks, tasks)"), "For the robot cart they must be"),
        ("npz_episodes.py", ("folder.glob(", "folder.globe("), "raised AttributeError at {}:"),
        ("npz_episodes.py", ("camera)[frame]", "camera)[frame + 99]"), "raised IndexError at {}:"),
        ("npz_episodes.py", ("def picture", "def image"), "abstract method"),
        ("worlds.py", ("def render", "def show"), "Dock lacks the method render"),
        ("worlds.py", ('"ceiling"', '"roof"'), "does not observe as the robot cart does"),
        ("worlds.py", ("Transition(reward=gained, ", "dict(reward=gained, "), "Return a robots.sim.Transition"),
        ("worlds.py", ("self.steps += 1", "self.step_count += 1"), "raised AttributeError at {}:"),
        ("losses.py", ("def huber", "def hubert"), "'losses:huber' cannot be loaded"),
    ],
)
def test_a_source_a_simulator_or_a_pointer(dock, capsys, file, changes, message):
    edit(file, *changes)
    assert message.format(Path(file).absolute()) in refusal(capsys, "dock")


def test_a_checkpoint_is_not_served_by_a_module_that_it_no_longer_fits(repository, capsys):
    repository("experiments.py")
    train("conv", "run", 1)
    assert main(["eval", "run", "--model.width=8"]) == 2
    assert "eye.0.weight is [64, 3, 8, 8], not [8, 3, 8, 8]" in capsys.readouterr().err


@pytest.mark.parametrize("horizon", [2, 3, 4, 5])
def test_a_loss_for_each_step_is_never_taken_for_one_for_each_row(repository, capsys, horizon):
    repository("experiments.py")
    edit("experiments.py", "mean(dim=(1, 2))", "mean(dim=(0, 2))")
    assert "a value for each row" in refusal(capsys, "conv", f"--model.action-horizon={horizon}")


@pytest.mark.parametrize(
    ("where", "made", "changed", "message"),
    [
        (TORCH, "self.register_buffer('seen', torch.zeros(1), False)", "self.seen += 1", "checkpoints would not hold"),
        (TORCH, "self.register_buffer('seen', None)", "self.seen = batch['state']", "shape or type of seen"),
        (TORCH, "self.register_buffer('seen', torch.tensor(0))", "self.seen = self.seen + 0.1", "or type of seen"),
        (FLAX, "self.seen = nnx.BatchStat(jnp.int32(0))", "self.seen = nnx.BatchStat(self.seen + 0.1)", "type of seen"),
    ],
)
def test_a_buffer_that_a_checkpoint_could_not_hold(repository, capsys, where, made, changed, message):
    repository(where[0])
    edit(where[0], CHUNK, f"        {made}\n{CHUNK}", LOSS, f"{LOSS}        {changed}\n")
    assert message in refusal(capsys, where[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (("(losses * counts).mean(dim=(1, 2))", "losses.mean()"), "An objective returns (losses, sums)"),
        (("(losses * counts).mean(dim=(1, 2))", "losses.mean(dim=(0, 2))"), "An objective returns (losses, sums)"),
    ],
)
def test_an_objective_with_a_wrong_shape_fails_the_first_step(dock, capsys, changes, message):
    edit("losses.py", *changes)
    assert main(train_line("dock", "run", 2, "--algorithm.simulator=None")) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tail", "flags", "message"),
    [
        (".exp().add_(1)", (), "modified by an inplace operation"),
        (
            ".put_(torch.tensor([0]), torch.ones(1))",
            ("--deterministic",),
            "does not have a deterministic implementation",
        ),
    ],
)
def test_a_loss_that_the_first_step_could_not_take(repository, capsys, tail, flags, message):
    repository("experiments.py")
    edit("experiments.py", "mean(dim=(1, 2))", f"mean(dim=(1, 2)){tail}")
    assert message in refusal(capsys, "conv", *flags)
