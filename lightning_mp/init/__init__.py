"""Deferred initialisation: the edits of a module that is built on the meta device are replayed on its slices."""
