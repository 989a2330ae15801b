"""A module across the mesh: layouts, sharded layers, the gradient reducer, optimizers, deferred initialisation."""
