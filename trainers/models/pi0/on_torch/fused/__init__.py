"""The action expert in Triton, for sampling on a Hopper card. `gemma.read_on` is its plain twin."""
