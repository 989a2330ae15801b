"""The ways in which a group's tensors travel. `base.py` has the interface."""
