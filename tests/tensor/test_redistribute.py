"""Every move between two placements, with its first and second derivatives, against the whole values."""

from itertools import product

import pytest
import torch
from ranks import on_mesh

from lightning_mp.tensor.cut import Cut, adjacent
from lightning_mp.tensor.placement import Copied, Partial, Replicate, Shard, of_gradient
from lightning_mp.tensor.redistribute import redistribute

SHAPE = (6, 3, 7)


def locally(placement, whole, stream):
    """This rank's tensor for a value. All ranks draw the same from `stream`."""
    group = placement.group
    if isinstance(placement, Partial):
        terms = torch.randn(group.size, *SHAPE, generator=stream)
        return (terms - terms.mean(0) + whole / group.size)[group.rank].clone()
    return placement.take(whole).clone() if isinstance(placement, Shard) else whole.clone()


def assert_holds(placement, local, whole):
    if isinstance(placement, Partial):
        local = placement.group.all_reduce(local.detach().clone(memory_format=torch.contiguous_format), "test")
    torch.testing.assert_close(local, placement.take(whole) if isinstance(placement, Shard) else whole)


@pytest.mark.parametrize(
    "transport", [{}, {"shared_memory": False}, {"backend": "cpu:gloo"}], ids=["shared memory", "gloo", "like NCCL"]
)
def test_every_move(transport):
    def work(mesh):
        group, stream, tried = mesh.model, torch.Generator().manual_seed(0), 0
        cuts = [(0, adjacent(2, 2, 2)), (1, adjacent(1, 0, 2)), (2, Cut([0, 2, 1, 1, 0, 2, 2], 3))]
        shards = [Shard(group, *each) for each in cuts]
        for source, target in product(
            [Replicate(group), Partial(group), *shards], [Replicate(group), Copied(group), *shards]
        ):
            if isinstance(source, Shard) and source == target:
                continue
            value, upstream, second = torch.randn(3, *SHAPE, generator=stream)
            x = locally(source, value, stream).requires_grad_()
            before, y = x.detach().clone(), redistribute(x, source, target, "test")
            assert_holds(target, y, value)
            assert torch.equal(x, before)

            seed = locally(of_gradient(target), upstream, stream).requires_grad_()
            (grad,) = torch.autograd.grad(y, x, seed, create_graph=True)
            assert_holds(of_gradient(source), grad, upstream)
            assert_holds(target, torch.autograd.grad(grad, seed, locally(source, second, stream))[0], second)
            tried += 1
        return tried

    assert on_mesh(3, work, **transport) == [22] * 3
