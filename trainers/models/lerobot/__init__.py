"""The files beside the weights in a LeRobot policy's folder: its features, its processors and their statistics."""
