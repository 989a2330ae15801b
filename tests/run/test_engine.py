"""The engine in a plain loop, with no Trainer."""

import pytest
from blocks import SEQUENCES, Block
from lab import assert_same, regression, sgd
from ranks import alone, on_mesh
from torch import nn

from lightning_mp import local_tensor
from lightning_mp.run.config import Config
from lightning_mp.run.engine import Engine
from lightning_mp.run.loop import Loop


def on_one_device():
    net = nn.Sequential(Block(), Block("heads"))
    optimizer = sgd(net.parameters())
    for batch in SEQUENCES:
        regression(net, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("options", [{}, {"layerwise": True}, {"shard_optimizer": True}], ids=str)
def test_a_plain_loop_gives_one_devices_result(options):
    def work(mesh):
        net, loop = nn.Sequential(Block(), Block("heads")), Loop()
        engine = Engine(net, mesh, Config.read({"min_shard_size": 0, **options}), loop)
        engine.start()
        loop.optimizers = [optimizer := sgd(net.parameters())]
        engine.adopt_optimizers()
        for batch in SEQUENCES:
            own = [tensor.chunk(engine.replicas.size)[engine.replicas.rank] for tensor in batch]
            loss = engine.step(lambda batch: regression(net, batch), (engine.share_batch(own),), training=True)
            with engine.backward():
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loop.updates += 1
        assert local_tensor(net[0].down.weight).shape == (12, 13 - mesh.model.rank)
        engine.close()
        assert all(type(parameter) is nn.Parameter for parameter in net.parameters())
        return net.state_dict(), optimizer.state_dict()["state"]

    want = alone(on_one_device)
    for got in on_mesh(4, work, model_size=2):
        assert_same(got, want)
