"""The grid of ranks, its two transports and the differentiable collectives."""
