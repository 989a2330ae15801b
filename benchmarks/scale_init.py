"""What one rank among many pays to initialise a Llama of 4.5 billion weights that was built on the meta device.

    python benchmarks/scale_init.py

The other ranks do not exist, so the times are CPU seconds of one thread, without any waiting. It needs 3 GB of memory.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_mp import local_tensor
from lightning_mp._compat.patches import Patches
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.lifetime import join_fsdp
from lightning_mp.run.config import Config
from lightning_mp.run.engine import Engine
from lightning_mp.run.loop import Loop
from lightning_mp.run.sharder import Sharder
from lightning_mp.tensor.context import context_of

TENSOR_PARALLEL = 8  # ranks; the replicas divide each slice further, as with `shard_weights`
SIZES: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
COUNTS: dict[str, Any] = {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}


def measure(ranks: int) -> tuple[float, int]:
    """The seconds that the first rank takes, and the weights that it holds."""
    mesh = Mesh.fake(TENSOR_PARALLEL, ranks // TENSOR_PARALLEL)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES, **COUNTS))
    # The engine gives no values to a module on a fake mesh, so this does what it would do on a real one.
    plan, divides = Engine(model, mesh, Config.read({}), Loop()).plan, mesh.data.size > 1
    context = context_of(mesh.model)
    sharder = Sharder(model, mesh, mesh.world, torch.device("cpu"), min_fsdp_size=1 << 14 if divides else None)
    with Patches() as patches:
        join_fsdp(patches, context, mesh, divides)
        start = time.process_time()
        sharder.give_values(plan, ())
        return time.process_time() - start, sum(local_tensor(each).numel() for each in model.parameters())


def rows(sizes: Sequence[int] = (8, 64, 1024)) -> dict[str, dict[int, float]]:
    """Each row's label, and its figure for each number of ranks."""
    torch.set_num_threads(1)  # waiting threads would count as CPU time
    found = {ranks: measure(ranks) for ranks in sizes}
    return {
        "random initialisation, 4.5B weights (s)": {ranks: seconds for ranks, (seconds, _) in found.items()},
        "weights of this rank (millions)": {ranks: weights / 1e6 for ranks, (_, weights) in found.items()},
    }


if __name__ == "__main__":
    for label, figures in rows().items():
        print(f"{label:42}", *(f"{ranks:5} ranks: {figure:7.2f}" for ranks, figure in figures.items()))
