"""The cost model: predicts a step's traffic, memory and time on each mesh, and recommends a mesh."""
