"""The names on which users' code and stored files depend. A release may add keys and exports, and removes none."""

import json
import pkgutil

import attrs
import pytest

import robots
import trainers
from robots import transforms
from tests.helpers import ROOT, tiny

MANIFEST = """
    format format_version step sha256 data_fingerprint files.config.json.bytes files.config.json.sha256
    arrays.params arrays.train_state tally.sums tally.skipped tally.skipped_in_a_row tally.owes_row
"""
ROBOT_MANIFEST = """
    asset_id micro_batch_size
    batch_shape.cameras batch_shape.prompt_length batch_shape.action_horizon batch_shape.action_tokens
"""
LANGUAGE_MANIFEST = "reference_sha256 plan.micro_batch_tokens plan.recompute plan.cache_tokens"
LAUNCH = """
    time step command directory fingerprint damaged datasets data.fingerprint git host platform device nvidia_driver
    python packages resumed.path resumed.manifest_sha256
    devices.name devices.memory_bytes devices.is_accelerator devices.has_compiler
    changes.path changes.old changes.new changes.absent changes.affects_results
"""
ROBOT_LAUNCH = "weights.seed data.revisions"
LANGUAGE_LAUNCH = "weights.path weights.sha256"
KINDS = {
    "imitation": (("pi05_libero", "--batch-size=2"), ROBOT_MANIFEST, ROBOT_LAUNCH),
    "grpo": (("smollm_grpo", "--algorithm.val-responses-per-prompt=0"), LANGUAGE_MANIFEST, LANGUAGE_LAUNCH),
    "robot_grpo": (("libero_spatial_grpo_pi05", "--algorithm.eval-episodes=0"), ROBOT_MANIFEST, ROBOT_LAUNCH),
}


def keys(value, prefix=""):
    """The dotted keys at every depth. The items of a list share the key of the list."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}{key}"
            yield from keys(item, f"{prefix}{key}.")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # which the old path of a moved module gives
def test_every_released_name_imports():
    for name in (ROOT / "tests/public.txt").read_text().split():
        assert pkgutil.resolve_name(name) is not None, name


@pytest.mark.parametrize(("flags", "manifest_keys", "launch_keys"), KINDS.values(), ids=KINDS)
def test_the_manifest_and_the_provenance_keep_their_keys(flags, manifest_keys, launch_keys):
    trainers.train(tiny(*flags, "--num-train-steps=1"))
    run = trainers.train(tiny(*flags, "--resume", "--allow-config-change", "--lr-schedule.peak-lr=2e-3"))
    manifest = json.loads((run.checkpoint / "manifest.json").read_text())
    launches = json.loads((run.path / "provenance.json").read_text())["launches"]
    assert {*MANIFEST.split(), *manifest_keys.split()} - set(keys(manifest)) == set()
    assert {*LAUNCH.split(), *launch_keys.split()} - set(keys(launches)) == set()


def test_the_transforms_before_normalisation_keep_their_repr():
    """Computed statistics count as stale when it changes."""
    joints = (robots.Joint("elbow", convention="mirrored"), robots.Joint("grip", "fraction", "gripper"))
    camera = robots.Camera("top", "base_0_rgb")
    robot = robots.Robot(name="arm", state=joints[:1], actions=joints, cameras=[camera], control_hz=10.0)
    elbow = "Joint(name='elbow', unit='rad', kind='position', convention='mirrored')"
    grip = "Joint(name='grip', unit='fraction', kind='gripper', convention='pi')"
    assert repr(transforms.action_space(robot, adapt_to_pi=True, delta=True).steps) == (
        f"(PiConvention(robot=Robot(name='arm', state=({elbow},), actions=({elbow}, {grip}), "
        "cameras=(Camera(key='top', slot='base_0_rgb', required=True),), control_hz=10.0, state_keys=('state',), "
        "asset_id=None)), DeltaActions(mask=(True, False)))"
    )


def test_a_robot_keeps_its_fields():
    """A config holds its robot, so one more field changes the fingerprint of every run."""
    assert {kind: list(attrs.fields_dict(kind)) for kind in (robots.Robot, robots.Joint, robots.Camera)} == {
        robots.Robot: ["name", "state", "actions", "cameras", "control_hz", "state_keys", "asset_id"],
        robots.Joint: ["name", "unit", "kind", "convention"],
        robots.Camera: ["key", "slot", "required"],
    }
