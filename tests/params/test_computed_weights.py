"""Weights that a parametrization computes are sharded, and FSDP shards those of recurrent layers."""

import pytest
import torch
from lab import Net, Task, each_matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from lightning_mp import local_tensor


def holding_at_most(share, build, data=None):
    def scenario(lab):
        def look(_, module, *__):
            matrices = [each for each in module.parameters() if each.ndim > 1]
            found.append(sum(local_tensor(each).numel() for each in matrices) / sum(each.numel() for each in matrices))

        found = []
        result = lab.fit(Task(build()), data, callbacks=[LambdaCallback(on_train_batch_end=look)])
        assert not lab.mp or found[-1] <= share, str(lab.last.strategy.plan)
        return result

    return scenario


def with_each_layer(change):
    def build():
        net = mlp()
        change(net[1]), change(net[3])
        return net

    return build


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("mp, dp, options", [(3, 1, {}), (2, 2, {"shard_weights": True})], ids=str)
def test_layers_under_a_parametrization_are_sharded(mp, dp, options):
    changes = {
        "weight_norm": parametrizations.weight_norm,
        "the older weight_norm": torch.nn.utils.weight_norm,
        "spectral_norm": parametrizations.spectral_norm,
        "softplus": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus(8)),
        "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    }
    scenarios = {name: holding_at_most(0.45, with_each_layer(change)) for name, change in changes.items()}
    each_matches_one_device(scenarios, mp, dp, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fsdp_shards_recurrent_layers(device):
    def build(kind):
        rnn = kind(10, 6, num_layers=2, bidirectional=True, batch_first=True)
        return lambda: Net(lambda s, x: s.out(s.rnn(x)[0]), rnn=rnn, out=nn.Linear(12, 5))

    data = vectors((3, 10), (3, 5))
    scenarios = {kind.__name__: holding_at_most(0.52, build(kind), data) for kind in (nn.LSTM, nn.GRU, nn.RNN)}
    each_matches_one_device(scenarios, 1, 2, shard_weights=True)
