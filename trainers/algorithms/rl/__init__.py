"""What the algorithms of reinforcement learning share: rewards, advantages and the clipped loss."""
