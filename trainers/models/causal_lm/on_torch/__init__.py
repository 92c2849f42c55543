"""Language models in Torch: the module that is trained, its sampler, and the reference."""
