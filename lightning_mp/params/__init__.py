"""A module's parameters on the mesh: layouts, resharding, FSDP, the gradient reducer and optimizers."""
