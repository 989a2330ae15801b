"""FSDP (ZeRO-3), which `shard_weights=True` turns on.

An FSDP-sharded tensor is an ordinary `ShardedTensor` whose group is the data axis or the whole world. Where all
replicas make the same call, as in an optimizer's step, the usual rules run on the local shards. In a training step each
replica makes its own calls, and they all-gather the weights that they use.

*Gathering* here always means over the data axis. The result is what the rank would hold without FSDP: the full tensor,
or its tensor-parallel shard.

    state.py      the mode, which is a `WeightStore`
    dispatch.py   whether a call runs on local shards or on gathered weights (`compiled.py` for graphs)
    uses.py       gathered weights in autograd
    scheduler.py  which transfer the replicas make next (`schedule.py` predicts that)
    weights.py    the collectives for a transfer, one for each weight so far (`transfers.py` has those of one tensor)
"""
