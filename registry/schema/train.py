"""The config of one experiment."""

from collections.abc import Iterator
from typing import Any, Literal

import attrs

from registry import tables
from registry.schema.algorithms.interface import AlgorithmConfig
from registry.schema.algorithms.supervised import Supervised
from registry.schema.cluster import Cluster
from registry.schema.data.interface import DataConfig
from registry.schema.data.lerobot import LeRobotData
from registry.schema.fields import (
    FOLDER_NAME,
    FRACTION,
    NOT_EMPTY,
    NOT_NEGATIVE,
    POSITIVE,
    FieldError,
    at_most,
    operational,
    setting,
)
from registry.schema.models.interface import BackendName, ModelConfig
from registry.schema.models.pi0 import Pi0Config
from registry.schema.optimization import AdamW, CosineSchedule, Schedule
from registry.schema.weights import WeightLoader
from robots.spec import Robot


@attrs.frozen(kw_only=True)
class TrainConfig:
    """Everything that defines a training run."""

    name: str = operational(attrs.NOTHING, "The entry's name in the registry.", FOLDER_NAME)
    description: str = operational("", "One line on what the entry is for.")
    exp_name: str | None = operational(None, "Name of this run, and of its folder.", FOLDER_NAME)
    sweep: str | None = operational(None, "The sweep of which this run is a trial. Sweeps set it.", NOT_EMPTY)
    tags: tuple[str, ...] = operational((), "Words to find the run by, here and in wandb. They keep it from gc.")
    notes: str | None = operational(None, "Any text about the run, for wandb and for reports.")
    backend: BackendName = operational("jax", "The framework that trains. Checkpoints of the pi0 family open on both.")

    model: ModelConfig = setting(Pi0Config(), "The model.")
    weight_loader: WeightLoader = setting(WeightLoader(), "The weights to start from.")
    data: DataConfig = setting(LeRobotData(), "The data.")
    algorithm: AlgorithmConfig = setting(Supervised(), "What a step does.")
    optimizer: AdamW = setting(AdamW(), "The optimizer.")
    lr_schedule: Schedule = setting(CosineSchedule(), "The learning rate over time.")
    ema_decay: float | None = setting(
        0.99, "Decay of the moving average of the weights, which is what gets served. None keeps none.", FRACTION
    )

    seed: int = setting(
        42,
        "Decides fresh weights, data order, augmentation, noise and, without data.split_seed, the held-out data.",
        NOT_NEGATIVE,
    )
    batch_size: int = setting(
        32,
        "Samples in one update. For a language model the flag sets algorithm.prompts_per_step.",
        POSITIVE,
        at_most(1_000_000),
    )
    num_train_steps: int = setting(30_000, "Steps in the whole run.", POSITIVE)
    micro_batch_size: int | None = operational(
        None, "Samples on a device at once; must divide its share of the batch. None picks the fastest fit.", POSITIVE
    )
    fsdp_devices: int = operational(
        1, "Devices that share one copy of the state. Further ones hold further copies.", POSITIVE
    )
    fsdp_gather: Literal["step", "layer"] | None = operational(
        None,
        "When devices exchange weights and gradients: once a step, for which each holds a whole copy of both, or for "
        "each layer of each micro-batch. None picks `step` where an estimate says that it fits.",
    )
    cluster: Cluster = operational(Cluster(), "Where the workers are.")
    num_workers: int = operational(
        2,
        "Processes for each trainer's batches, rewards or built-in simulators. 0 uses none.",
        NOT_NEGATIVE,
        at_most(1024),
    )
    frame_cache_gb: float = operational(50.0, "Disk space for decoded pictures. 0 decodes each time.", NOT_NEGATIVE)
    frame_cache_dir: str | None = operational(
        None, "The frame cache's folder. None is ~/.cache/trainbook/frames.", NOT_EMPTY
    )

    log_interval: int = operational(100, "Steps between rows of metrics.", POSITIVE)
    eval_interval: int = operational(1_000, "Steps between evaluations.", POSITIVE)
    evaluations: tuple[str, ...] = operational((), "What `trainbook run` ends with: replay, or simulators by name.")
    save_interval: int = operational(1_000, "Steps between checkpoints.", POSITIVE)
    keep_period: int | None = operational(
        5_000, "Checkpoints at multiples of this step are kept, besides the newest.", POSITIVE
    )
    keep_last: int = operational(1, "How many of the newest checkpoints are kept.", POSITIVE)
    keep_best: bool = operational(True, "Save the step with the best validation so far, and keep it.")
    save_buffer_gb: float | None = operational(
        None,
        "Host memory for the copy that a save writes in the background. None is 60% of what is free.",
        NOT_NEGATIVE,
    )
    max_skipped_steps: int = operational(
        3, "The run fails at so many steps in a row whose loss or gradient is not finite.", POSITIVE
    )
    stall_seconds: float | None = operational(
        1800.0, "The run fails when a phase makes no progress for so long. None waits for ever.", POSITIVE
    )
    deterministic: bool = operational(False, "On a GPU, use only kernels that repeat to the bit. They are slower.")
    resume: bool = operational(False, "Continue the run of this name from its newest checkpoint.")
    resume_or_start: bool = operational(False, "Resume if there is a run of this name: for jobs that get restarted.")
    resume_from: str | None = operational(
        None, "Continue this checkpoint, with its optimizer and step, as a new run.", NOT_EMPTY
    )
    allow_config_change: bool = operational(False, "Resume although the config or the data changes the results.")
    allow_changed_code: bool = operational(False, "Resume, serve or evaluate although your own code has been edited.")
    overwrite: bool = operational(False, "Delete the run of this name and start again.")

    checkpoint_base_dir: str = operational("./checkpoints", "Runs go in <this>/<name>/<exp_name>.", NOT_EMPTY)
    run_dir: str | None = operational(
        None, "The run's exact folder, in place of one under checkpoint_base_dir.", NOT_EMPTY
    )
    assets_base_dir: str = operational("./assets", "Computed statistics go under <this>/<name>.", NOT_EMPTY)
    project_name: str = operational("trainbook", "The wandb project.", NOT_EMPTY)
    wandb_group: str | None = operational(None, "The wandb group. None is WANDB_RUN_GROUP, or else name.", NOT_EMPTY)
    wandb_enabled: bool = operational(True, "Log to wandb; offline when there is no login.")
    policy_metadata: dict[str, Any] | None = operational(
        None, "Handed to the robot's client along with the policy, as a JSON object.", hash=False
    )

    @property
    def trains_language(self) -> bool:
        """Whether the model writes text, and is no robot policy."""
        return "generate" in self.model.offers

    def _repr_html_(self) -> str:
        """For a notebook: a row for each field, with a robot by its name."""

        def rows(section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
            for name, value in attrs.asdict(section, recurse=False).items():
                if attrs.has(type(value)) and not isinstance(value, Robot):
                    yield from rows(value, f"{prefix}{name}.")
                else:
                    yield prefix + name, value.name if isinstance(value, Robot) else repr(value)

        return tables.as_html(["field", "value"], rows(self, ""))

    def __attrs_post_init__(self) -> None:
        model, fix = f"a {self.model.type!r} model", "Start from an entry of that kind."
        if self.data.gives != self.model.reads:
            raise FieldError("data", f"{self.data.type!r} does not go with {model}. {fix}")
        if lacking := " or ".join(ability for ability in self.algorithm.needs if ability not in self.model.offers):
            raise FieldError(
                "algorithm", f"{self.algorithm.type!r} does not go with {model}, which cannot {lacking}. {fix}"
            )
        if (self.resume or self.resume_or_start) and self.overwrite:
            raise FieldError("resume", "cannot be combined with overwrite. Keep the run or replace it: pass one.")
