"""Writing and reading checkpoints and weights without holding a whole model."""
