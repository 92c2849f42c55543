"""Plans many runs, and reports on them."""
