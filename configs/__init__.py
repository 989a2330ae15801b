"""Hydra config groups, importable as `pkg://lightning_mp.configs`."""

from omegaconf import OmegaConf

# `${built_in:x}` is x. It marks a default that only the built-in models get: see lightning_mp/app/origins.py.
OmegaConf.register_new_resolver("built_in", lambda value: value, replace=True)
