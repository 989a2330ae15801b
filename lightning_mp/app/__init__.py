"""The `lightning-mp` command, with its built-in models and data."""
