"""The layerwise hybrid, in which each rank of a tensor-parallel group has its own samples, as under DDP.

A sharded layer collects the samples of the whole group, multiplies them by its local shard, and returns each rank's
own samples to it (`layers.py`), so its weights are never communicated. `dispatch.py` routes calls to those layers.

Inside a feed-forward block, a column layer's output goes straight to a row layer (`hidden.py`). `feed_forward.py`
finds such blocks in eager code, and `compiled.py` finds them in a compiled graph.
"""
