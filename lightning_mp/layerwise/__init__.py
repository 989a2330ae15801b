"""The layerwise hybrid: ordinary tensors are sharded by samples, so each rank computes on its own, as under DDP.

A sharded layer redistributes its input, works on the samples of the whole group, and gives each rank its own back. So
its weights never travel. The rules know nothing of this: `dispatch.py` here stands before them. Inside a
feed-forward block, `hidden.py` takes a column layer's output straight to the row layer.
"""
