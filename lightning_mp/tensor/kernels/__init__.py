"""Runs custom kernels on local shards. Any kernel that this package does not cover gets gathered tensors.

A kernel that reads raw memory needs a declaration of the axes along which it is independent (`signature.py`). It comes
from the user or from `third_party.py`, becomes a rule (`declared.py`), and is checked once (`verification.py`). A
custom Function that is written in torch's own operations needs none: its body runs on the sharded tensors (`plain.py`).
"""
