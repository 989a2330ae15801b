"""Bags, and tables with sparse gradients."""

import pytest
import torch
import torch.nn.functional as F
from lab import Net, Task, matches_one_device, tokens
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_mp import advise, local_tensor
from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.trace import guess


def recommender(sparse=True):
    def forward(net, x):
        weights = x[:, 1:].double().sin() * net.scale
        return (net.users(x[:, 0]) * net.history(x[:, 1:], per_sample_weights=weights) + net.users(x[:, 1])).sum(-1)

    users, history = nn.Embedding(53, 7, 5, sparse=sparse), nn.EmbeddingBag(53, 7, mode="sum", sparse=sparse)
    return Net(forward, users=users, history=history, scale=nn.Buffer(torch.ones(5)))


def loss(net, batch):
    return F.softplus(net(batch[0])).mean()


def dense(value):
    if isinstance(value, (dict, list)):
        return {key: dense(value[key]) for key in (value if isinstance(value, dict) else range(len(value)))}
    return value.to_dense() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(
    ("optimizer", "mp", "dp", "options"),
    [
        (lambda ps: torch.optim.SGD(ps, 0.05, momentum=0.9), 3, 1, {}),
        (lambda ps: torch.optim.SGD(ps, 0.05, momentum=0.9), 1, 2, {"shard_optimizer": True}),
        (lambda ps: torch.optim.SparseAdam(list(ps), 0.05), 2, 2, {}),
        (lambda ps: torch.optim.Adagrad(ps, 0.05), 2, 2, {"shard_optimizer": True}),
        (lambda ps: torch.optim.SparseAdam(list(ps), 0.05), 1, 2, {}),
    ],
)
def test_sparse_gradients_stay_sparse_and_the_run_resumes(optimizer, mp, dp, options):
    def scenario(lab):
        seen = []

        def look(_, task, __):
            seen.extend((p.grad.is_sparse, p.grad.to_dense()) for p in task.parameters())
            assert lab.mp in (None, 1) or all(local_tensor(p).shape[1] < 7 for p in task.parameters())

        flags = {"callbacks": LambdaCallback(on_before_optimizer_step=look), "accumulate_grad_batches": 2}
        lab.fit(Task(recommender(), loss, optimizer), tokens(), **flags)
        result = lab.fit(Task(recommender(), loss, optimizer), tokens(), lab.folder / "end.ckpt", max_epochs=2, **flags)
        return dense(result), seen

    matches_one_device(scenario, mp, dp, **options)


def test_hooks_and_autograd_see_them_whole_and_a_penalty_makes_them_dense():
    def scenario(lab):
        net, seen = recommender(), []
        net.users.weight.register_hook(lambda grad: grad * 2)
        net.users.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.mul_(0.7).to_dense()))

        def with_penalty(net, batch):
            value = loss(net, batch)
            if net.training:
                (grad,) = torch.autograd.grad(value, net.history.weight, retain_graph=True)
                seen.append((grad.is_sparse, grad.to_dense()))
            return value + net.history.weight.square().mean() if len(seen) % 4 == 1 else value

        task = Task(net, with_penalty, lambda ps: torch.optim.SGD(ps, 0.05))
        return lab.fit(task, tokens(), accumulate_grad_batches=3), seen

    matches_one_device(scenario)


def test_a_table_that_one_replica_has_not_read():
    def scenario(lab):
        def some(net, batch):
            x = batch[0] if lab.mp else batch[0][:6]
            return net.users(x).square().sum() / (1 if lab.mp else 2) if lab.replica == 0 else net.other.sum() * 0

        net = Net(None, users=nn.Embedding(53, 4, sparse=True), other=nn.Parameter(torch.ones(1)))
        return lab.fit(Task(net, some, lambda ps: torch.optim.SGD(ps, 0.05)), tokens(), limit_val_batches=0)

    matches_one_device(scenario, 2, 2)


def test_bags_with_dense_gradients_and_a_bare_table():
    def forward(net, x):
        ends = torch.tensor([0, 2, 2, 9, x.numel()])
        return net.largest(x.flatten(), ends).sum() + net.counted(x).sum(1) * F.embedding(x, net.bare).mean(1)

    def scenario(lab):
        largest, counted = (
            nn.EmbeddingBag(53, 5, mode="max", include_last_offset=True),
            nn.Embedding(53, 5, scale_grad_by_freq=True),
        )
        result = lab.fit(
            Task(Net(forward, largest=largest, counted=counted, bare=nn.Parameter(torch.randn(53, 5))), loss), tokens()
        )
        assert not lab.mp or lab.last.strategy.plan.sharded_share == 1
        return result

    matches_one_device(scenario, 3)


def test_such_a_table_cannot_be_cut_by_vocabulary():
    with pytest.raises(ValueError, match='users can only be cut as a "column"'):
        make_plan(guess(recommender()), 2, {"users": "row"}, 0)


def test_layerwise_keeps_them_whole():
    def scenario(lab):
        result = lab.fit(Task(recommender(), loss, lambda ps: torch.optim.SparseAdam(list(ps))), tokens())
        return result["weights"]

    matches_one_device(scenario, layerwise=True)


def test_they_stay_sparse_in_calls_without_a_rule_and_in_tables_that_do_not_declare_it():
    def forward(net, x):
        rows = torch.embedding(net.raw.weight, x, sparse=True) * F.embedding(x, net.plain.weight, sparse=True)
        return (rows + net.narrow(x)).sum((1, 2))

    def scenario(lab):
        tables = {"raw": nn.Embedding(53, 4, sparse=True), "narrow": nn.Embedding(53, 1, sparse=True)}
        task = Task(
            Net(forward, plain=nn.Embedding(53, 4), **tables), loss, lambda ps: torch.optim.SparseAdam(list(ps))
        )
        return lab.fit(task, tokens(), options={"plan": {"net.raw": "column", "net.narrow": "column"}})

    matches_one_device(scenario)


def test_the_advice_takes_them():
    assert advise(Task(recommender(), loss), tokens()[0], 2, link="pcie", min_shard_size=0).best.memory > 0
