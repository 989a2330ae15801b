"""Tensors that the replicas divide among them, under `shard_weights` (FSDP, ZeRO-3).

Such a tensor is a sharded one like any other, but over the data axis or over all ranks. So where all replicas make the
same call, as in an update, the rules work on the shares. A step's calls are each replica's own, and gather the weight.
"""
