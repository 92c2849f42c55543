"""OpenVLA-OFT without a framework: its sizes, its leaves, its files and its inputs."""
