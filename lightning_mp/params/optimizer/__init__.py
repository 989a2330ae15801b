"""The user's optimizer on sharded parameters, optionally with its state sharded over the replicas (ZeRO-1)."""

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.
