"""Logits that are never built, since they are often most of a step's memory.

A wide head returns a pending tensor (`heads.py`), which records casts, views and scaling (`pending.py`). A loss on it
(`losses.py`) computes the logits a chunk of tokens at a time, on this rank's part of the vocabulary (`chunks.py`). Any
other use builds them, so all code stays right.
"""

CALLS_USER_CODE = False
