"""GRPO for robot policies, on the reward of a simulator."""
