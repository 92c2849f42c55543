"""The entries that ship with trainbook, in one file for each family."""

from registry.entries import act, aloha, demo, droid, language, lerobot, libero, libero_grpo

ENTRIES = (
    *demo.ENTRIES,
    *lerobot.ENTRIES,
    *act.ENTRIES,
    *aloha.ENTRIES,
    *droid.ENTRIES,
    *libero.ENTRIES,
    *libero_grpo.ENTRIES,
    *language.ENTRIES,
)
