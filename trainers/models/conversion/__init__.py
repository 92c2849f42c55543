"""Taking a checkpoint to another layout."""
