"""What both backends share of pi0 and pi0.5: sizes, the table of weights, inputs and memory. NumPy only."""
