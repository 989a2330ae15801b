"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""
