"""The Lightning strategy and the parts behind its hooks."""
