"""PPO on a robot policy: robot GRPO's episodes and objective, with advantages from a value head."""
