"""Works out what follows from a change to a config, and is easy to miss in a list of values.

The rules work on flat values, since the old side may come from a release with other fields.
"""

from collections.abc import Iterator

from registry.comparable import ACTION_SPACE, RECORDING, differing, reasons, split_differences
from registry.flat import CODE, Flat
from registry.schema import AlgorithmConfig, ModelConfig, ModuleConfig
from registry.schema.models.interface import BYTE_TOKENIZER

_WEIGHT_SHAPES = (
    "model.type",
    "model.pi05",
    "model.action_dim",
    "model.paligemma_variant",
    "model.action_expert_variant",
    "model.vision_variant",
    "model.image_size",
    "model.lora_rank",
    "model.variant",
)
_SPAN = ("num_train_steps", "lr_schedule.type", "lr_schedule.warmup_steps", "lr_schedule.decay_steps")


def consequences(old: Flat, new: Flat) -> list[str]:
    """One sentence for each consequence of changing the flat config `old` to `new`."""

    def changed(*paths: str) -> list[str]:
        return differing((old, new), paths)

    def texts() -> Iterator[str]:
        source = new.get("data.statistics", "auto")
        borrowed = source == "borrowed" or (source == "auto" and new.get("data.assets.assets_dir") is not None)
        algorithm = AlgorithmConfig.registered.get(new.get("algorithm.type", "supervised"))
        imitates = algorithm is not None and "imitate" in algorithm.needs
        causes = changed(*RECORDING, *ACTION_SPACE) if imitates else []
        if causes and not borrowed:
            yield f"The statistics need recomputing, as {', '.join(causes)} changed."
        elif causes and not changed("data.assets.assets_dir", "data.assets.asset_id"):
            yield f"The borrowed statistics may no longer fit and need recomputing, as {', '.join(causes)} changed."

        if changed("model.normalization"):
            yield "Old checkpoints expect the other normalisation, and give wrong actions under this one."

        causes = changed(*_WEIGHT_SHAPES)
        if changed("model.tokenizer") and BYTE_TOKENIZER in (old["model.tokenizer"], new["model.tokenizer"]):
            causes.append("model.tokenizer")
        if causes:
            yield f"Old checkpoints no longer load into this model, as {', '.join(causes)} changed."
        elif causes := changed(*_module_arguments(new)):
            yield f"Old checkpoints may no longer load into this module, as {', '.join(causes)} changed."
        elif changed("model.freeze") and set(old["model.freeze"]) - set(new["model.freeze"]):
            yield "Old checkpoints cannot be resumed: they have no optimizer state for what was frozen."

        if (
            changed(*_SPAN, "lr_schedule.peak_lr", "lr_schedule.decay_lr")
            and (gap := _schedule_gap(new)) != _schedule_gap(old)
            and gap
        ):
            yield f"The schedule no longer spans the run: {gap}."
        if imitates and changed("batch_size") and not changed("num_train_steps"):
            yield f"The run sees {new['batch_size'] / old['batch_size']:.3g} times as many samples."
        if changed("batch_size", "micro_batch_size") and new["batch_size"] % (new.get("micro_batch_size") or 1):
            yield "micro_batch_size does not divide batch_size, so the run will be refused."
        if causes := split_differences((old, new)):
            yield f"Other episodes are held out, so val_loss is not comparable with earlier runs ({', '.join(causes)})."
        elif _validates(old) and _validates(new) and (found := list(reasons("val_loss", (old, new)))):
            yield f"val_loss is not comparable between the two sides: {'; '.join(found)}."
        if causes := changed(CODE.rstrip(".")):
            also = ", serving and evaluation" * bool(changed(f"{CODE}transform"))
            yield f"Your code has changed ({', '.join(causes)}), so resuming{also} of old runs will be refused."
        pins = [flat.get("weight_loader.pinned") or {} for flat in (old, new)]
        if all(pins) and pins[0]["sha256"] != pins[1]["sha256"]:
            yield "The runs started from different weights."

    return list(texts())


def _validates(flat: Flat) -> bool:
    return bool(flat.get("data.repo_id") and (flat.get("data.val_fraction") or flat.get("data.val_episodes")))


def _module_arguments(flat: Flat) -> list[str]:
    """The fields from which a user's module may take the shapes of its weights."""
    kind = ModelConfig.registered.get(flat.get("model.type", ""))
    is_module = kind is not None and issubclass(kind, ModuleConfig)
    return [path for path in flat if is_module and path.startswith("model.") and path != "model.dtype"]


def _schedule_gap(flat: Flat) -> str | None:
    steps, warmup, decay = (
        flat.get(path) for path in ("num_train_steps", "lr_schedule.warmup_steps", "lr_schedule.decay_steps")
    )
    if steps and warmup and warmup >= steps:
        return f"the run ends at step {steps}, within the warm-up of {warmup}"
    if not steps or not decay or decay == steps or flat.get("lr_schedule.peak_lr") == flat.get("lr_schedule.decay_lr"):
        return None
    return f"the run ends at step {steps}, and the decay at {decay}"
