"""What both backends share of the pi0 family: sizes, the table of weights, inputs and memory. NumPy only."""
