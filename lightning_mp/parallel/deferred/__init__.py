"""Deferred initialisation: a module is built on the meta device, its edits are logged, and they are replayed on slices."""
