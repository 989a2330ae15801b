"""Adapters that let other libraries drive the engine."""

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.
