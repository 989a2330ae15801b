"""Hydra config groups, importable as `pkg://lightning_mp.configs`."""
