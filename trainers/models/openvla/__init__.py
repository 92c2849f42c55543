"""OpenVLA-OFT. Only `on_torch` needs a framework."""
