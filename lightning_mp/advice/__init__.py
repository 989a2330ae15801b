"""The cost model: what a step would send, hold and take on each mesh, and which mesh to use."""
