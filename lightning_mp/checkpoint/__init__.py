"""Writes and reads checkpoints and weights without holding the full model on any rank.

There are three formats: one file (`single.py`), a sharded folder (`folder.py`) and safetensors (`export.py`).
Whatever rank 0 writes reaches it through `stream.py`. Each format is read into the lazy tensors of `lazy.py`, from
which a rank takes only its shard. `weights.py` builds `load_weights` on those.
"""
