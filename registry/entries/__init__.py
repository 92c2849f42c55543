"""The entries that ship with trainbook, a file a family."""

from registry.entries import aloha, demo, droid, language, lerobot, libero

ENTRIES = (*demo.ENTRIES, *lerobot.ENTRIES, *aloha.ENTRIES, *droid.ENTRIES, *libero.ENTRIES, *language.ENTRIES)
