"""Layouts, for each rank of a mesh of 2 replicas × 3 slices. No rank needs another for that."""

import pytest
import torch

from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.layout import Layout, Owned
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.sharded import wrap

WHOLE, CUT = torch.arange(14.0).view(2, 7), Cut([0, 2, 1, 1, 0, 2, 2], 3)


def mesh_of(rank, device=None):
    return Mesh(Group(rank % 3, 3, None), Group(rank // 3, 2, None), device)


def stored(mesh, is_sharded, owner):
    model = Shard(mesh.model, 1, CUT) if is_sharded else Replicate(mesh.model)
    if owner is not None:
        model = Layout(mesh, model, Owned(owner)).over_world(len(WHOLE))
    return wrap(model.take(WHOLE), model) if isinstance(model, Shard) else WHOLE


@pytest.mark.parametrize("owner", [None, 0, 1])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_each_element_is_saved_once_and_by_its_owner(is_sharded, owner):
    total = torch.zeros_like(WHOLE)
    for rank in range(6):
        tensor = stored(mesh := mesh_of(rank), is_sharded, owner)
        layout = Layout.of(tensor, mesh)
        assert layout.data == (Replicate(mesh.data) if owner is None else Owned(owner))
        for (row, column), chunk in layout.chunks(tensor):
            assert rank // 3 == (owner or 0)
            total[row : row + chunk.shape[0], column : column + chunk.shape[1]] += chunk + 1
    assert torch.equal(total, WHOLE + 1)


@pytest.mark.parametrize(
    ("is_sharded", "layerwise", "device", "group"),
    [
        (True, False, None, "data"),
        (True, True, torch.device("cuda"), "data"),
        (False, False, None, "data"),
        (False, True, None, "world"),
        (False, False, torch.device("cuda"), "world"),
    ],
)
def test_a_gradient_is_reduced_where_it_may_differ(is_sharded, layerwise, device, group):
    mesh = mesh_of(4, device)
    assert Layout.of(stored(mesh, is_sharded, None), mesh).reduction_group(
        mesh.world if layerwise else mesh.data
    ) is getattr(mesh, group)
