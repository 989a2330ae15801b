"""The backends that carry a group's tensors. `base.py` defines their interface."""
