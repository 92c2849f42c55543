"""Training on Ray. Importing this package does not import Ray.

The process that the user started stays the driver: it holds the lock, runs the loop and hears signals. Only the
training runs on the workers, which Ray Train places and restarts.
"""
