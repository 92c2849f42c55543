"""A lab's own simulator, data format, model and loss, and the entries that use them.

    python record.py recordings/dock       # drives the cart with a script, and writes a file for each episode
    train dock --exp-name first            # imitates that, and measures success in the simulator
    trainbook eval checkpoints/dock/first --sim dock
    train dock_grpo --exp-name first       # trains a small pi0.5 on the simulator's reward

The code is named by pointers such as "nets:KeypointPolicy", so reading this file imports no framework.
"""

import attrs

import registry
from robots import Camera, Joint, Robot, catalog, suites

CART = catalog.register(
    Robot(
        name="cart",
        state=(Joint("x", unit="m"), Joint("y", unit="m")),
        actions=(Joint("x", unit="m/s", kind="velocity"), Joint("y", unit="m/s", kind="velocity")),
        cameras=(Camera("ceiling", "base_0_rgb"),),
        control_hz=5.0,
    )
)

DOCK = suites.register(suites.Suite(name="dock", simulator="worlds:Dock", robot=CART, actions_per_call=2))


@registry.kind("my_lab.npz")
class NpzData(registry.EpisodeData):
    """A folder with one .npz file for each episode."""

    implementation = "npz_episodes:NpzSource"


@registry.kind("my_lab.keypoints")
class KeypointConfig(registry.ModuleConfig):
    """A policy that finds a few points in each picture, and acts on where they are."""

    on_torch = "nets:KeypointPolicy"
    keypoints: int = registry.setting(8, "Points that are found in each picture.")
    width: int = registry.setting(64, "Units of each hidden layer.")


@registry.kind("my_lab.huber")
class Huber(registry.Supervised):
    """Imitation with Huber's loss, which a few wild actions in a recording disturb less than the squared error."""

    on_torch = "losses:huber"
    delta: float = registry.setting(0.5, "Errors above this count linearly.")


RECORDINGS = NpzData(repo_id="./recordings/dock", robot=CART)

registry.register(
    registry.TrainConfig(
        name="dock",
        description="The lab's own policy learns to dock the cart. Seconds on a laptop.",
        backend="torch",
        model=KeypointConfig(action_horizon=4),
        data=attrs.evolve(RECORDINGS, val_fraction=0.1),
        # Augmentation would move the dock in the picture, and leave the actions as they were.
        algorithm=Huber(augment=False, simulator="dock", eval_episodes=50),
        lr_schedule=registry.CosineSchedule(warmup_steps=10, peak_lr=1e-2, decay_steps=200, decay_lr=1e-3),
        ema_decay=0.9,
        num_train_steps=200,
        log_interval=20,
        eval_interval=100,
    )
)

# It first imitates the recordings for a while, as `demo_grpo` does, and then improves on the simulator's reward.
grpo = registry.get("demo_grpo")
registry.register(
    attrs.evolve(
        grpo,
        name="dock_grpo",
        description="A small pi0.5 learns from the reward for getting closer to the dock.",
        data=RECORDINGS,
        algorithm=attrs.evolve(grpo.algorithm, simulator="dock"),
    )
)
