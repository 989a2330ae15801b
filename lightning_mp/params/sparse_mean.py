"""Averages an embedding table's sparse gradients over the replicas. Only the rows that they have read are sent."""

import torch
from torch import Tensor, nn

from lightning_mp.comm.group import Group
from lightning_mp.tensor.sharded import local_tensor

_TAG = "averaging sparse gradients"


def sparse_layers(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [each for each in module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag)) and each.sparse]


def sparse_tables(module: nn.Module) -> set[int]:
    """Returns the ids of the weights of the module's sparse embedding layers."""
    return {id(p) for layer in sparse_layers(module) for p in layer.parameters(recurse=False) if p.ndim == 2}


@torch.no_grad()
def average(table: Tensor, group: Group) -> None:
    """Collective. If one rank's gradient is dense, as when the loss has a penalty on the table, so is the mean."""
    grad = table.grad
    is_dense = grad is not None and not (grad.is_sparse and grad.sparse_dim() == 1)
    own = None if grad is None or is_dense else grad.coalesce()
    by_rank = group.gather_objects((grad is not None, is_dense, 0 if own is None else len(own.values())), _TAG)
    are_set, are_dense, counts = zip(*by_rank)
    if any(are_dense):
        if grad is None or grad.is_sparse:
            table.grad = torch.zeros_like(table) if grad is None else torch.zeros_like(table).add_(grad)
        local = local_tensor(table).grad
        assert local is not None
        local.copy_(group.all_reduce((local / group.size).contiguous(), _TAG))
    elif any(are_set):
        width = table.shape[1]
        rows = table.new_empty(0, dtype=torch.int64) if own is None else own.indices()[0]
        values = table.new_empty(0) if own is None else own.values().flatten() / group.size
        if any(counts):
            rows = group.all_gather(rows, counts, _TAG)
            values = group.all_gather(values, [count * width for count in counts], _TAG)
        mean = torch.sparse_coo_tensor(rows[None], values.view(len(rows), width), table.shape, check_invariants=False)
        table.grad = mean.coalesce()
