"""Episodes in simulators that run in processes of their own."""
