"""The user's optimizer on sharded parameters, optionally with its state sharded over the replicas (ZeRO-1)."""
