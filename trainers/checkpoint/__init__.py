"""The one checkpoint format, which both backends write and read without each other. See docs/formats.md."""
