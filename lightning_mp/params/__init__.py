"""A module's parameters on the mesh: layouts, resharding, weight stores, the gradient reducer and optimizers."""
