"""One module for each format of data. A config reaches its own through the pointer of its `data` section."""
