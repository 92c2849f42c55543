"""The action expert in Pallas, for sampling on a Hopper card. `gemma.read_on` is its plain twin."""
