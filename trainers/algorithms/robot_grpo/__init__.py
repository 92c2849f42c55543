"""GRPO for robot policies, on success in a simulator."""
