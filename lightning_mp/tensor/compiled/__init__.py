"""`torch.compile` on sharded tensors.

Dynamo treats a sharded tensor as an ordinary one of the full shape (`recording.py`), so it records the graph of one
device. `backend.py` then compiles that graph for the local shards (`local_graph.py`), compiles it with some calls
left eager (`pieces.py`), or runs it uncompiled.
"""
