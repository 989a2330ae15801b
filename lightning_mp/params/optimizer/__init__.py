"""The user's optimizer on sharded parameters, and with its state divided among the replicas (ZeRO-1)."""
