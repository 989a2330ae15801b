"""Runs a module on a mesh, step by step. This package owns the state of a run, and does not import Lightning."""

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.
