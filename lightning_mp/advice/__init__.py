"""The cost model: what a step would send, hold and take on each grid, and which grid to use."""
