"""The mesh of ranks, its groups, and their collectives."""
