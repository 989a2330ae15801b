"""Runs a module on a mesh, step by step. It owns the state of a run, and knows nothing of Lightning."""
