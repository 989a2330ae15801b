"""How torch's activation checkpointing keeps its inputs."""

from torch.utils import checkpoint

# In torch 2.11 a custom Function, which computes nothing, holds them for the recomputation. Later there is none.
INPUT_SAVER: type | None = getattr(checkpoint, "_NoopSaveInputs", None)
