"""Context parallelism: the ranks of a replica split each sample along its long axis, and keep the weights whole.

An activation is an ordinary `ShardedTensor` whose cut runs along tokens, rows or nodes. Most calls need only their
usual rules, which also sum a weight's gradient over the ranks. This package adds the rest:

    layers.py      a layer splits an input that is large and still whole
    rules.py       the table of the rules below, which are asked before the usual ones
    moving.py      a call that mixes the split axis runs along another, after an all-to-all
    attention.py   by heads (Ulysses), or by queries with gathered keys and values
    stencils.py    convolutions, pooling, interpolation, padding and shifts exchange halos
    norms.py       group, instance and batch norms combine the ranks' statistics
    indexing.py    lookups and sums by index, as on graphs, and slices of the split axis
    losses.py      each rank's losses are summed
    formats.py     a result's dtype and memory order are those of one device
    rebuilding.py  the backward pass fetches gathered tensors and halos again, so that only shards are saved
"""

# Importing them registers their rules.
from lightning_mp.tensor.context_parallel import attention, indexing, losses, norms, stencils  # noqa: F401

CALLS_USER_CODE = False
