"""Adapters that let other libraries drive the engine."""
