"""What a training step does. Each algorithm is a folder, and `rl` holds what those of reinforcement learning share."""
