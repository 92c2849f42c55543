"""The entries that ship with trainbook, in one file for each family."""

from registry.entries import aloha, demo, droid, language, lerobot, libero, libero_grpo

ENTRIES = (
    *demo.ENTRIES,
    *lerobot.ENTRIES,
    *aloha.ENTRIES,
    *droid.ENTRIES,
    *libero.ENTRIES,
    *libero_grpo.ENTRIES,
    *language.ENTRIES,
)
